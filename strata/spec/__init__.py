"""Speculative decoding: who drafts, and how much. The rules that judge a draft are the back ends'."""
