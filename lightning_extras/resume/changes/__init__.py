"""Compare a run's program with that of its checkpoint, and refuse or apply what has changed."""
