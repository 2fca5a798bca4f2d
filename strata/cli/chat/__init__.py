"""The chat of `strata run`: its commands, its line editor, its rendered answers and its saved files."""
