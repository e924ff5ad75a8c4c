"""Loading, prompts, one attention function, edits as data, and passes that record, resume and decode."""
