"""Requests in, tokens out: settings, the memory plan, scheduling and the synchronous step."""
