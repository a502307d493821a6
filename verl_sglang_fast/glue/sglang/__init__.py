"""SGLang: its seams, its HTTP requests, our hooks in its scheduler, and its model on meta tensors."""
