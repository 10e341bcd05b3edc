"""Observers: a summary of the data and a way to place levels on it, in a module."""
