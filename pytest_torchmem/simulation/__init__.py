"""Runs code on fake tensors, and reports it with the events of a real run.

``simulate`` starts in `simulator`. ``profile_graph`` needs only the `fake` package.
"""
