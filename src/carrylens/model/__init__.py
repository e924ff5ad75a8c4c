"""The model that a user opens once, and the edits that it takes."""
