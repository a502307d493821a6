"""verl 0.5.0. Every patch of it is in `hooks`."""
