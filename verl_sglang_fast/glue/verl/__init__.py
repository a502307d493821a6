"""What verl 0.5 and verl 0.9 share."""
