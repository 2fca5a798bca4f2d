"""Speculative decoding: who drafts, and how much. The back ends verify the drafts."""
