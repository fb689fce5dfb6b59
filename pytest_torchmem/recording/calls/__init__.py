"""What the traced calls mean: modules, backward passes, optimizer steps and source lines."""
