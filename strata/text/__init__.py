"""Text in and out: tokenizers, chat templates, streamed output and input files."""
