"""The public calls. Each checks its input, opens the model, and joins a table to its chart.

What needs torch is imported inside a call, after its checks, so that a slip is refused at once.
"""
