"""``profile_graph``: FLOPs and memory for each node of an FX graph, on fake tensors."""
