"""Creating and managing saved voices."""
