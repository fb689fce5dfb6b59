"""The memory of the whole process, tensors or not, and Python's garbage collector."""
