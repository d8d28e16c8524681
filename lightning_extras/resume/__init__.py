"""A fit under `AutoResume`: restoring the loop, the loaders and the random state, and handling signals."""
