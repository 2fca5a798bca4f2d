"""Several processes or machines as one engine, on Ray. `connection.connect` comes before any import of Ray."""
