"""Turns a running block into events, from the allocator and a tracer. It installs no hooks."""
