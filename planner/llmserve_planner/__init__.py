"""Plans pinned LLM instances for a CPU machine."""
