"""The published repositories and file layout of each downloadable model."""
