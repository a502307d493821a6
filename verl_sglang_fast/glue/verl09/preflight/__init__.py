"""What the driver checks and settles before Ray starts."""
