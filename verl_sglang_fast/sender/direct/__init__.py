"""The trainer's side of `direct`."""
