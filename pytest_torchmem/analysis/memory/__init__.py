"""From allocations and frees to the memory figures."""
