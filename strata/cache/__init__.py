"""The KV pool's pages, and the prefix cache that shares them among requests."""
