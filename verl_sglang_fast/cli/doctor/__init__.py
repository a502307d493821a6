"""`verl-sglang-fast doctor`: what goes wrong on clusters, with a remedy for each."""
