"""Measurement: load generation and accuracy."""
