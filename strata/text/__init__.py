"""Text in and out: tokenizers, chat templates, streaming, tool calls, structured output and input files."""
