"""Tensor operations, with a reference backend and optimized CPU and CUDA backends."""
