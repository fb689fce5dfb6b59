"""Recording the collectives of torch.distributed."""
