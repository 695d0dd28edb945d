"""Machines that are not here: what can be rented, and how fast it would be."""
