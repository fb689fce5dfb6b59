"""``profile_layers``: time, memory and FLOPs by layer and operator."""
