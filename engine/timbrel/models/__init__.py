"""The model interface, the registry of model families, and the ASR service."""
