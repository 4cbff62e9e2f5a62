"""The CPU backend, with quantized matmul kernels that LLVM compiles at run time."""
