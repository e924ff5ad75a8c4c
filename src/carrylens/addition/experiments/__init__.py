"""The experiments of a study of sums."""
