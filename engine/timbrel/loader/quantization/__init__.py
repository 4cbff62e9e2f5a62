"""Readers of quantized checkpoint formats, and round-to-nearest quantization."""
