"""Model files: reading GGUF and Hugging Face checkpoints, downloading them, and writing files safely."""
