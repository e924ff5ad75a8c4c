"""The study of a fine-tuning run: what training teaches, and the circuit that it builds."""
