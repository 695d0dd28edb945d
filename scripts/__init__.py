"""Checks that need more time or tools than the tests have."""
