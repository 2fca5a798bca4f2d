"""Checks of the promise that users can run: a table of disturbances, and receipts."""
