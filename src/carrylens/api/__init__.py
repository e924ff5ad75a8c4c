"""The public calls. Each checks its input, opens the model, and joins a table to its chart."""
