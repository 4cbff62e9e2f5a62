"""Readers of adapter file formats."""
