"""Holds the `sitecustomize` of the portable stack, and nothing else, because it goes on PYTHONPATH."""
