"""Whole checkpoints, in both lines of verl."""
