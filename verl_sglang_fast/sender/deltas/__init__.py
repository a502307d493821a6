"""Syncs that send only what has changed, while the engines generate."""
