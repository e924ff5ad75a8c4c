"""The charts and pictures of sums. No torch."""
