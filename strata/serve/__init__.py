"""The HTTP server: one request model, an API module for each translation, and the bridge to the engine's thread."""
