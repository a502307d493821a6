"""Our subclasses of verl's rollout classes, and our checkpoint engine."""
