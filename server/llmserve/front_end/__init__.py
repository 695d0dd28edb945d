"""Connects the HTTP side to the router, in one process or across several."""
