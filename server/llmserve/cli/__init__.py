"""Commands and printing."""
