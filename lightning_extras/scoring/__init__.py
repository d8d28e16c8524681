"""A stage's running losses and metrics, and the weights of the batches in an update."""
