"""Trains the starter model from public text and speech. This package is not shipped with the application."""
