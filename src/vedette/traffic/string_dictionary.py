"""Dictionary encoding, so that work on a column of strings is done once for a repeated value."""

import numpy as np
import polars as pl

from vedette.kernels.jit import kernel
from vedette.section import Array

MIN_ENCODED_ROW_COUNT = 1024

_CACHE_SLOT_COUNT = 1 << 14
_SAMPLE_ROW_COUNT = 256


def encode_dictionary(strings: pl.Series) -> tuple[Array, pl.Series]:
    """Return codes, and values by first occurrence, such that `values[codes]` is `strings`.

    The values can have a null and duplicates. Few strings, or distinct ones, are returned as is.
    """
    is_large = len(strings) >= MIN_ENCODED_ROW_COUNT
    if is_large and strings.head(_SAMPLE_ROW_COUNT).n_unique() < _SAMPLE_ROW_COUNT:
        strings = strings.rechunk()
        codes, first_rows = np.empty((2, len(strings)), np.uint32)
        cache = np.zeros(_CACHE_SLOT_COUNT, np.uint32)
        code_count = _assign_codes(strings.hash().to_numpy(), cache, codes, first_rows)
        values = strings[first_rows[:code_count]]
        if values[codes].equals(strings):  # Otherwise two hashes have collided.
            return codes, values
    return np.arange(len(strings), dtype=np.uint32), strings


@kernel
def _assign_codes(hashes: Array, cache: Array, codes: Array, first_rows: Array) -> int:
    """Reuse the code of an earlier row whose equal hash is in `cache`. Return the code count."""
    code_count = 0
    for row in range(len(hashes)):
        slot = hashes[row] & np.uint64(len(cache) - 1)
        if row and hashes[cache[slot]] == hashes[row]:
            codes[row] = codes[cache[slot]]
        else:
            cache[slot], codes[row], first_rows[code_count] = row, code_count, row
            code_count += 1
    return code_count
