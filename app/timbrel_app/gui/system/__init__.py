"""The models dialog, the doctor dialog and the setup panel."""
