"""Megatron: where a model's parameters are, how they are exported, and its checkpoints."""
