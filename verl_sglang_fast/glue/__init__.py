"""Where this package meets verl and SGLang."""
