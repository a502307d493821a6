"""From a job's spec and its GPUs to the memory settings of each replica."""
