"""Runs the real stack on one machine with no GPU or no Transformer Engine, for the commands and the tests.

It stands in for absent hardware and kernels only, never for code that maps or loads weights. It is active
only in processes started with `environment.portable_environment`, so never in a user's training run.
"""
