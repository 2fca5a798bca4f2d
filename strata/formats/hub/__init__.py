"""Downloads from the Hugging Face Hub: choosing files, checking their headers first, and resuming."""
