"""Which storages belong to the weights, buffers, gradients and optimizer state."""
