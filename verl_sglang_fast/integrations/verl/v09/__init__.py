"""verl from 0.9.0 on. Every patch of it is in `patches`."""
