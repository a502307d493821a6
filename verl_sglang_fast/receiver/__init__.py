"""What runs in each rank of the engine. It needs a model with `load_weights`, and nothing else of SGLang."""
