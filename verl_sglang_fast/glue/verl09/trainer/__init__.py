"""Our subclasses of verl's trainers."""
