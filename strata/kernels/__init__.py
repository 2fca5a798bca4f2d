"""Triton kernels. Each gives the same bytes as its numpy form in strata.cpu, however it is tiled."""
