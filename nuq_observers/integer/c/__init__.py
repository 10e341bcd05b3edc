"""Writes an integer model as C."""
