"""The kernels that copy and checksum tensors, the tables that drive them, and their twins for the CPU."""
