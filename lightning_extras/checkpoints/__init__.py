"""Finding, storing and exactly resuming checkpoints."""
