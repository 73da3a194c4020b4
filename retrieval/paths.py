"""Filesystem queries that raise on access errors.

`Path.exists`, `is_file`, `is_dir` and `glob` treat an unreadable directory as empty. A repair
would then drop valid objects, and a method would fall back on the shipped model.
"""

import stat
from collections.abc import Iterator
from pathlib import Path

_NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError)


def exists(path: Path) -> bool:
    return bool(_read_mode(path))


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_read_mode(path))


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_read_mode(path))


def iterate_files(directory: Path, suffix: str = "", depth: int | None = None) -> Iterator[Path]:
    """Yield the files ending in `suffix` that are `depth` levels below `directory`, or at any."""
    try:
        children = list(directory.iterdir())
    except _NOT_FOUND_ERRORS:
        return
    for path in children:
        if depth != 0 and is_dir(path):
            yield from iterate_files(path, suffix, depth and depth - 1)
        elif not depth and path.name.endswith(suffix):
            yield path


def _read_mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except (*_NOT_FOUND_ERRORS, ValueError):  # no name holds a null character
        return 0
