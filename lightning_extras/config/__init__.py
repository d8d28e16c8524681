"""What every other part shares: names, specs, patterns, checks of values, and the wording of errors."""
