"""Two checks that users can run to see that logits never change: a table of disturbances, and receipts."""
