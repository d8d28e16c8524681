"""Durations, a run's length, and the trigger for "every N"."""
