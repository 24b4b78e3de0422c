"""The grouped GEMM with its fused gather and activation."""
