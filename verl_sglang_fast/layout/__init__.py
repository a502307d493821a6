"""Where every byte goes: moves, the tracer and the planner. Knows nothing of verl, Ray, SGLang or Megatron."""
