"""Model execution: the decode loop, CUDA graphs and batch scheduling."""
