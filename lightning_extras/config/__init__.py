"""What every other part shares: names, specs, patterns, durations, and a run's length and ranks."""
