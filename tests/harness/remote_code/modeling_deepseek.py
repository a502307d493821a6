raise ImportError("the published modelling code was written for transformers 4, and nothing should run it")
