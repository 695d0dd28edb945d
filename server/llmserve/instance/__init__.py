"""The worker process. It may run under another interpreter: standard library only."""
