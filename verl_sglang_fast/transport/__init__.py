"""How bytes and messages travel. Knows nothing of verl, Ray, SGLang or Megatron."""
