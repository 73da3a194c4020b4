"""A compiled binary heap of (value, ref) pairs in two arrays, with the greatest pair on top."""

from numba import njit

from retrieval.index.base import IdArray
from retrieval.metrics import FloatArray

# Without reference counts, a call with array arguments costs no atomic operations.
HELPER_OPTIONS = {"_nrt": False, "forceinline": True, "error_model": "numpy"}
HELPER_OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
njit_helper = njit(**HELPER_OPTIONS)
"""Compiles a function that allocates nothing, and that only compiled code calls."""


@njit_helper
def is_greater(value: float, ref: int, other_value: float, other_ref: int) -> bool:
    return value > other_value or (value == other_value and ref > other_ref)


@njit_helper
def push(values: FloatArray, refs: IdArray, size: int, value: float, ref: int) -> int:
    """Add a pair to a heap of `size` pairs, and return the new size."""
    position = size
    while position:
        parent = (position - 1) >> 1
        if is_greater(values[parent], refs[parent], value, ref):
            break
        values[position], refs[position], position = values[parent], refs[parent], parent
    values[position], refs[position] = value, ref
    return size + 1


@njit_helper
def replace_top(values: FloatArray, refs: IdArray, size: int, value: float, ref: int) -> None:
    position = 0
    while 2 * position + 1 < size:
        child, right = 2 * position + 1, 2 * position + 2
        if right < size and is_greater(values[right], refs[right], values[child], refs[child]):
            child = right
        if is_greater(value, ref, values[child], refs[child]):
            break
        values[position], refs[position], position = values[child], refs[child], child
    values[position], refs[position] = value, ref


@njit_helper
def pop(values: FloatArray, refs: IdArray, size: int) -> int:
    """Move the top pair to index `size - 1`, and return that index, which is the new size."""
    size -= 1
    value, ref = values[0], refs[0]
    replace_top(values, refs, size, values[size], refs[size])
    values[size], refs[size] = value, ref
    return size


@njit_helper
def keep_least(values: FloatArray, refs: IdArray, size: int, value: float, ref: int) -> int:
    """Add a pair, drop the greatest if the arrays are full, and return the new size."""
    if size < len(values):
        return int(push(values, refs, size, value, ref))
    if is_greater(values[0], refs[0], value, ref):
        replace_top(values, refs, size, value, ref)
    return size


@njit_helper
def sort(values: FloatArray, refs: IdArray, size: int) -> None:
    """Turn a heap of `size` pairs into an ascending list."""
    while size:
        size = pop(values, refs, size)
