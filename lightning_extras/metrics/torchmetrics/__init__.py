"""The adapter for torchmetrics' metrics and the user's own, and our replacements for some of them."""
