"""One module for each API. Each turns a body into an `Order`, and answers into its own replies and events."""
