"""Edges between a model's parts: scoring them, patching them, and running the model on some of them alone."""
