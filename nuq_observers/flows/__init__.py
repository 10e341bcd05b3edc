"""Whole-model steps: prepare, calibrate, convert, save and load."""
