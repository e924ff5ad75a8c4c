"""Sums as one source of tokens: their prompts, answers and pairs on the engine."""
