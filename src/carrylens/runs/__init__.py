"""Running experiments: their units of work, the run folder, resuming, and Ray. It knows no one experiment."""
