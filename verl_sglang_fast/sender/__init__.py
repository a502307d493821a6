"""What runs in each trainer rank: it picks the path and drives one sync."""
