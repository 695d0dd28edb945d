"""Choice of instance, and the metrics of what was served."""
