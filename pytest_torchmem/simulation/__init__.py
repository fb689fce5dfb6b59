"""Runs code on fake tensors, and reports it with the events of a real run.

``simulate`` starts in `simulator`. ``profile_graph`` uses `fake` and the kernels' registry.
"""
