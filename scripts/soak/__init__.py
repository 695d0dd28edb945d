"""Mixed load with random faults, against a real server."""
