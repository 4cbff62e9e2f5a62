"""Text normalization: from written form to spoken form."""
