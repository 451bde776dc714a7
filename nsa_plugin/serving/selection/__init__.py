"""Choosing the tokens that a row attends to: what all families do alike."""
