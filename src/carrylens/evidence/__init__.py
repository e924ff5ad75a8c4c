"""Stored tables, intervals, claims, and the one rule that turns a claim into a verdict."""
