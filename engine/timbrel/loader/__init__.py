"""Checkpoint reading, weight loading, device selection and memory planning."""
