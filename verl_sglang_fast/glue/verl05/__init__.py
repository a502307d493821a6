"""The glue for verl 0.5. Every patch of verl is in `patches`, and every patch of its SGLang in `sglang_patches`."""
