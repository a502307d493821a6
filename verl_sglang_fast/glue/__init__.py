"""All that knows of verl, SGLang or Megatron."""
