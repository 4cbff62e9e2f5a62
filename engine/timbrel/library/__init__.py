"""What ships with Timbrel and what it stores. Nothing here imports torch."""
