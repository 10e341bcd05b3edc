"""Checkpoints, shards, and the reading of what earlier releases stored."""
