"""See `manager`."""
