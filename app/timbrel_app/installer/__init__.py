"""GPU detection and installation of the torch runtime."""
