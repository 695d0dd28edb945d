"""An LLM inference server for CPUs."""
