"""Runs the Dockerfile's steps in chroots, where there is no Docker engine. See docs/deploy.md."""
