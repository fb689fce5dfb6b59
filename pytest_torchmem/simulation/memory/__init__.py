"""The memory of the simulated GPU."""
