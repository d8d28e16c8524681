"""Helpers that every part shares: devices, ranks and shards, nests, random state, warnings and credentials."""
