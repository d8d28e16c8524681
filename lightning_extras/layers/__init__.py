"""Initializers and activations by name."""
