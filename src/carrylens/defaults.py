"""What every layer may name in a message."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M"
