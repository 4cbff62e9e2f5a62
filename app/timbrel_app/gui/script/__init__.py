"""The Script page."""
