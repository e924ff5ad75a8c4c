"""Loading, one table of sites, one attention function, edits as data, and passes that record, resume and decode."""
