"""What a run on sums has found so far, read from its tables. No torch."""
