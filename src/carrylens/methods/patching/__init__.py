"""Pairs of token sequences, metrics, and sweeps that patch one part of a model after another."""
