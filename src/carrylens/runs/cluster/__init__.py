"""Doing a run's units on the workers of a Ray cluster."""
