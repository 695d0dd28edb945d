"""Processes, pinning and memory binding."""
