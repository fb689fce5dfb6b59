"""``profile_lines``: process, GPU and tensor memory by source line."""
