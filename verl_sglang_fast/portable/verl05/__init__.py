"""What the portable stack needs for verl 0.5 and the releases of its time. It runs only on the CPU."""
