"""Syncs that send only what has changed, while the engines generate.

A sender compares each inbox with its copy, strip by strip, so FP8 needs nothing of its own. The commit is an ordinary
update request, which all ranks of an engine take between the same two passes. They first agree that all have the delta,
and wait for the last pass. What the engine rounds or computes on in place travels whole each time, and has no checksum.
"""
