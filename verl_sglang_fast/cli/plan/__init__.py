"""`verl-sglang-fast plan`: whether a job fits, from its overrides and its model's config.json alone."""
