"""`verl-sglang-fast bench`: a real Megatron model against real SGLang servers, with random weights."""
