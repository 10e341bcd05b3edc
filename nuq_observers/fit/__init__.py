"""Fitters: pure functions from a summary of the data to levels."""
