"""The edits that a user writes, and what is measured or recorded under them."""
