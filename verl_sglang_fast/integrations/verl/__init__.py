"""verl: its seams, its config as a typed spec, the choice of a path, and the classes that it loads."""
