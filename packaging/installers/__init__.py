"""Installer builders for Linux, Windows and macOS, driven by `packaging/build`."""
