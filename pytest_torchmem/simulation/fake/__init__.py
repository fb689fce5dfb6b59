"""Runs code on fake tensors and reports its events, for ``simulate`` and ``profile_graph``."""
