"""One module for each API. Each translates a body into a `GenerationRequest`, and answers into its own replies."""
