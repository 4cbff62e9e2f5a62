"""Paths, atomic files, SQLite, downloads, caches and progress reporting. Nothing here imports torch."""
