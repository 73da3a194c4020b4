"""Compiled wildcard matching on a `TextColumn`, which reads blocks from LMDB's memory map.

numba's cache tracks only this file: touch it after changing the constants that it imports.
"""

import re
from collections.abc import Iterable

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dicomnode.storage.columns import BLOCK_SIZE, CODE_BYTES, LENGTH_BYTES, IdMaskArray, TextColumn
from dicomnode.storage.tables import Txn

_ANY_RUN, _ANY_CHARACTER, _END = 0xFD, 0xFE, 0xFF  # bytes that UTF-8 never uses
_CODE_MASK = (1 << BLOCK_SIZE.bit_length()) - 1
_MAX_EAGER_VALUES = 64  # matching these costs less than finding those that a candidate has

type _Bytes = NDArray[np.uint8]


def encode_literal(text: str) -> bytes:
    """Return a pattern that matches only `text`. Patterns may be concatenated."""
    return text.encode(errors="surrogatepass")


def encode_wildcard(pattern: str) -> bytes:
    """Return a pattern in which `*` is any run of characters and `?` is one."""
    wildcards = bytes.maketrans(b"*?", bytes([_ANY_RUN, _ANY_CHARACTER]))
    return encode_literal(re.sub(r"\*+", "*", pattern)).translate(wildcards)


def select_matching(
    txn: Txn, column: TextColumn, patterns: Iterable[bytes], candidates: IdMaskArray
) -> IdMaskArray:
    """Return those of `candidates` that have a text which matches any of `patterns`."""
    program = np.frombuffer(b"".join(pattern + bytes([_END]) for pattern in patterns), np.uint8)
    matches = np.zeros_like(candidates)
    for first_id, block in column.iterate_blocks(txn):
        _match_block(np.frombuffer(block, np.uint8), first_id, program, candidates, matches)
    return matches


def compile_matching() -> None:
    """Compile the matching, or load it from numba's cache, so that no query waits for that."""
    no_bytes, no_cases = np.frombuffer(b"", np.uint8), np.zeros(0, bool)
    _match_block(no_bytes, 0, no_bytes, no_cases, no_cases)


@njit(cache=True)
def _match_block(
    block: _Bytes, first_id: int, program: _Bytes, candidates: IdMaskArray, matches: IdMaskArray
) -> None:
    """Each distinct value is matched at most once. No index exceeds `block`, even a corrupt one."""
    if len(block) < CODE_BYTES + 8:
        return
    value_count = min(
        (min(_get_uint32(block, CODE_BYTES), len(block)) - CODE_BYTES) // 4 - 1, BLOCK_SIZE
    )
    codes, is_match = block[:CODE_BYTES].view(np.uint16), np.zeros(_CODE_MASK + 1, np.bool_)
    end_id = first_id + BLOCK_SIZE
    own_candidates, own_matches = candidates[first_id:end_id], matches[first_id:end_id]
    if value_count <= _MAX_EAGER_VALUES:
        is_match[:_MAX_EAGER_VALUES] = True
    else:
        for slot in range(len(own_candidates)):
            is_match[codes[slot] & _CODE_MASK] |= own_candidates[slot]
    for code in range(value_count):
        if is_match[code]:  # so far, whether a candidate may have this value
            position = CODE_BYTES + 4 * code
            start, end = _get_uint32(block, position), _get_uint32(block, position + 4)
            is_match[code] = _match_value(block, start, min(end, len(block)), program)
    for slot in range(len(own_candidates)):
        own_matches[slot] = own_candidates[slot] & is_match[codes[slot] & _CODE_MASK]


@njit(forceinline=True)
def _get_byte(array: _Bytes, position: int) -> int:
    return int(np.int64(array[np.uint64(position)]))  # unsigned, so that no index wraps around


@njit(forceinline=True)
def _get_uint32(block: _Bytes, position: int) -> int:
    low = _get_byte(block, position) | _get_byte(block, position + 1) << 8
    return int(low | _get_byte(block, position + 2) << 16 | _get_byte(block, position + 3) << 24)


@njit(forceinline=True)
def _match_value(block: _Bytes, position: int, end: int, program: _Bytes) -> bool:
    """Return whether any text in `block[position:end]` matches any pattern of `program`."""
    while position + LENGTH_BYTES <= end:
        start = position + LENGTH_BYTES
        position, counter = min(start + _get_uint32(block, position), end), 0
        while counter < len(program):
            if _match_text(block, start, position, program, counter):
                return True
            while _get_byte(program, counter) != _END:
                counter += 1
            counter += 1
    return False


@njit(forceinline=True)
def _match_text(block: _Bytes, position: int, end: int, program: _Bytes, counter: int) -> bool:
    """Match the pattern at `program[counter]`. A mismatch extends the last `_ANY_RUN`."""
    resume_counter, resume_position = -1, position
    while position < end:
        token = _get_byte(program, counter)
        if token == _get_byte(block, position) and token != _END:
            position, counter = position + 1, counter + 1
        elif token == _ANY_CHARACTER:
            position, counter = _skip_character(block, position, end), counter + 1
        else:
            if token == _ANY_RUN:
                resume_counter = counter + 1
            elif resume_counter < 0:
                return False
            else:
                position = _skip_character(block, resume_position, end)
            counter, token = resume_counter, _get_byte(program, resume_counter)
            if token == _END:
                return True
            while token < _ANY_RUN and position < end and _get_byte(block, position) != token:
                position += 1
            resume_position = position
    while _get_byte(program, counter) == _ANY_RUN:
        counter += 1
    return bool(_get_byte(program, counter) == _END)


@njit(forceinline=True)
def _skip_character(block: _Bytes, position: int, end: int) -> int:
    position += 1
    while position < end and _get_byte(block, position) & 0xC0 == 0x80:  # a continuation byte
        position += 1
    return position
