"""What training needs from the engine."""
