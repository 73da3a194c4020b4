"""Imports, before threads start, the packages that several threads use.

Python 3.14 locks `a.b` and then `a`. If another thread is importing `a`, which imports `a.b`, one
of the two fails with a deadlock error. These packages import their modules in that way.
"""

import gc
from importlib import import_module

_GC_THRESHOLD = 20_000  # ten times the default
_SCIPY_PACKAGES = ("scipy.fft", "scipy.linalg", "scipy.ndimage", "scipy.sparse", "scipy.special")


def defer_garbage_collection() -> None:
    """Collect less often: scanning what imports allocate takes a tenth of a start."""
    gc.set_threshold(_GC_THRESHOLD)


def import_shared_packages() -> None:
    for name in ("anyio", "numba", "retrieval.index", *_SCIPY_PACKAGES):
        import_module(name)
