"""Everything that knows of verl, SGLang or Megatron, with one folder for each."""
