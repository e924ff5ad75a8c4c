"""The public `Model`, and what is measured on it: edits, patches, circuits and variables."""
