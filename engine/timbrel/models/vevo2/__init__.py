"""The Vevo2 model family, which includes the starter model."""
