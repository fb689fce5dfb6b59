"""Keeps Python's cycle collector from deciding the peak.

A tensor in a reference cycle lives until the collector happens to run, which depends on all that
the process did before. With the collector paused it lives to the end of the block, every time.
"""

import gc
from collections.abc import Callable


def pause_gc() -> Callable[[], None]:
    """Returns the function that resumes it."""
    # A threshold of 0 rather than gc.disable(), a switch that the block may read or flip.
    threshold = gc.get_threshold()[0]
    gc.set_threshold(0)
    return lambda: gc.set_threshold(gc.get_threshold()[0] or threshold)
