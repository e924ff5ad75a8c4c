"""Interchange interventions: finding the subspace, heads or neurons that hold a variable."""
