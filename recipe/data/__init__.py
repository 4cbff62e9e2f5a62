"""Text, speech and augmentation for the training stages."""
