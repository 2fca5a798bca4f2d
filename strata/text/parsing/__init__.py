"""What `ReplyParser` is built from: the reasoning parser and the tool call parser."""
