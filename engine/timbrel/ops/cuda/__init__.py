"""The CUDA backend, with fused kernels that NVRTC compiles at run time."""
