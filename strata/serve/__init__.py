"""The HTTP server: one request model, an API module for each translation, and a handler that they share."""
