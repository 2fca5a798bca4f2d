"""Sampling tokens, and proposing and verifying drafts."""
