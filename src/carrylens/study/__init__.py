"""Presets, units of work, the run folder, and the findings drawn from its tables."""
