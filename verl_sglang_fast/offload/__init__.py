"""Carries the trainer's tensors between the GPU and pinned host memory."""
