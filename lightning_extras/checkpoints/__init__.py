"""Checkpoint files and sharded folders: write, verify, find and prune them."""
