"""Metrics: the kinds, the adapter for torchmetrics' and the user's, and the container for several outputs."""
