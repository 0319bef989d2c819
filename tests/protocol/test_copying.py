"""Rows are copied rightly, wherever they lie in memory."""

import numpy as np
import pytest

from feedline_protocol.elements.copying import copy_rows


@pytest.mark.parametrize("dtype", ["u1", "?", "<f4", ">f4", "c8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_each_offset_in_a_page_gives_the_same_rows(dtype, transposed):
    size = 512 * 256
    numbers = np.random.default_rng(0).integers(0, 3, size + 4096).astype(dtype)
    arrays = [numbers[start : start + size].reshape(512, 256) for start in range(0, 4096, 129)]
    arrays = [array.T for array in arrays] if transposed else arrays
    rows = np.zeros((len(arrays), *arrays[0].shape), numbers.dtype.newbyteorder("="))
    copy_rows(arrays, rows)
    assert np.array_equal(rows, np.stack(arrays))
