"""The experiments of a tuning (the paper's section 5). Each table has a row for the model of each `step`."""
