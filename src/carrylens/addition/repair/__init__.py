"""Policies that choose the attention edits of each decoding step, their calibration, and plans."""
