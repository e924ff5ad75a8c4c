"""The experiments that know a digit, a file for each question."""
