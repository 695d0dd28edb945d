"""Checks the Helm chart against a real API server. See docs/kubernetes.md."""
