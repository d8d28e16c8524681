"""Names, specs, patterns and durations: the spellings that every other part shares."""
