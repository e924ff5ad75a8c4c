"""Doing a study's units on the workers of a Ray cluster."""
