KiB = 2**10
MiB = 2**20
GiB = 2**30
F32 = 4


def about(size):
    """Equal but for a few scalars, such as the loss and its gradient."""
    return _About(size)


class _About:
    def __init__(self, size):
        self.size = size

    def __eq__(self, other):
        return 0 <= other - self.size < 64

    def __repr__(self):
        return f"{self.size} plus a few scalars"


def bytes_of(tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
