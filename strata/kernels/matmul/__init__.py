"""Matrix products: `matvec` for few rows, `mma` for more and `gemm` for long steps. All compute the sum in `terms`."""
