"""One file for each question: its sizes, its units of work, its figures, its findings and its claims.

A finished run is read without torch, so whatever needs torch is imported inside the function that measures.
"""
