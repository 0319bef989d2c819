"""Rounding sizes, so that freed memory fits later requests."""

_PAGE = 4096


def size_class(nbytes: int) -> int:
    """Round up to a page, and by less than an eighth."""
    step = max(_PAGE, 1 << max(0, nbytes.bit_length() - 4))
    return max(_PAGE, -(-nbytes // step) * step)
