"""A user's file becomes records of text. It knows nothing of sums."""
