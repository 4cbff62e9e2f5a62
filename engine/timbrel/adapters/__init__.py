"""LoRA adapters: loading, stacking, merging into the active weights, and export."""
