"""Tests that run in the second environment, with verl 0.5.0."""
