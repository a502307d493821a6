"""The memory budget: numbers in, a decision with its reasons out. All sizes are bytes, and are for one GPU."""
