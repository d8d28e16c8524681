"""Losses: the kinds, the adapters for torch's and the user's, and the container for several outputs."""
