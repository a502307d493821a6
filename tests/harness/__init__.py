"""Real trainers and engines in processes of their own, and toy ones in threads."""
