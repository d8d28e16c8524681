"""Find what a run has changed in the user's objects, store that as tensors and builtins, and put it back."""
