"""Runs a whole, unmodified program on the virtual GPU, for ``torchmem run`` and ``fit``."""
