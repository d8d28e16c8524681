"""What losses and metrics share: named outputs, shapes, class labels and running sums."""
