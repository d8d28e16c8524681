"""Losses, metrics, and the containers that match them to named outputs."""
