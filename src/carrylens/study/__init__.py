"""Experiments and their units, estimates and verdicts, and the run folder that they are worked through in."""
