"""``capture_activations``: copies of each layer's inputs and outputs."""
