"""Moves, and where each element of a tensor comes from."""
