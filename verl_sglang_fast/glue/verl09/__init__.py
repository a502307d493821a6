"""The glue for verl 0.9. Every patch of verl is in `patches`."""
