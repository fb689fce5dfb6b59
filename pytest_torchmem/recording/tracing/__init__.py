"""A ``sys.settrace`` tracer, and what can be learned from a Python frame."""
