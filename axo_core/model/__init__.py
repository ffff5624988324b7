"""What a model can do, and the forward pass that scores a batch with it."""
