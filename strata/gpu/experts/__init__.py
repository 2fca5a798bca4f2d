"""Where a GPU finds each expert: all in VRAM, or on the host behind a cache."""
