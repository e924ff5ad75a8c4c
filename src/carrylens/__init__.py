"""carrylens: how a language model carries digits."""
