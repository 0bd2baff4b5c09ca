"""The sparse form in which a reply's mostly empty arrays of counts cross the network."""

import math

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter

from vedette.section import Array, Section

_CELL_BYTES = np.dtype(np.uint32).itemsize + np.dtype(np.int64).itemsize
_MIN_SAVED_BYTES = 256
"""Less does not pay for the header of the indices."""
_MAX_DECODED_BYTES = 256 << 20
_SHAPE_ADAPTER = TypeAdapter(dict[str, list[NonNegativeInt]])


def count_encoded_bytes(values: Array) -> int:
    """Return the size of `values` in the smaller of its dense and its sparse form."""
    if values.dtype != np.int64:
        return values.nbytes
    return min(values.nbytes, int(np.count_nonzero(values)) * _CELL_BYTES + _MIN_SAVED_BYTES)


def encode_sparse(reply: Section) -> tuple[Section, Section]:
    """Return `reply` with only the filled cells of its sparse arrays, and those cells' indices."""
    indices = {
        name: np.flatnonzero(values).astype(np.uint32)
        for name, values in reply.arrays.items()
        if count_encoded_bytes(values) < values.nbytes
    }
    cells = {name: reply.arrays[name].ravel()[filled] for name, filled in indices.items()}
    shapes = {name: list(reply.arrays[name].shape) for name in indices}
    return Section(reply.metadata, reply.arrays | cells), Section(shapes, indices)


def decode_sparse(reply: Section, index: Section) -> Section:
    """Invert `encode_sparse`. Raise `ValueError` or `LookupError` if untrusted input is invalid."""
    shapes = _SHAPE_ADAPTER.validate_python(index.metadata, strict=True)
    if sum(map(math.prod, shapes.values())) * np.dtype(np.int64).itemsize > _MAX_DECODED_BYTES:
        raise ValueError(f"the arrays exceed {_MAX_DECODED_BYTES} bytes")
    arrays = dict(reply.arrays)
    for name, shape in shapes.items():
        arrays[name] = np.zeros(shape, np.int64)
        arrays[name].reshape(-1)[index.arrays[name]] = reply.arrays[name]
    return Section(reply.metadata, arrays)
