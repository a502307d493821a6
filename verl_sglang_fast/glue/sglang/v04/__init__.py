"""SGLang 0.4.6.post5 and 0.4.8.post1, which verl 0.5 runs."""
