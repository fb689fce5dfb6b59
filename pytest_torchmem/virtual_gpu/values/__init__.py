"""True values for the small tensors of a GPU that runs no kernel, and an account of the rest."""

DEFAULT_LIMIT = 2 * 2**20
"""Tensors of up to this many bytes hold true values.

The layers of a test's toy model are under it, and the weight matrices of a billion-parameter model
are over it, so that those cost neither host memory nor the CPU's time.
"""
INDEX_FACTOR = 8
"""Masks and indices (bool, int32, int64) may be this many times larger: code branches on them."""
