"""The search among a million COMB vectors, by the method of `search`.

`expand_vectors` makes them from the 200,000 of that benchmark's twenty patients. The queries are
those of the held-out scans.
"""

from collections.abc import Iterator

from benchmarks.measurement import Measurement
from benchmarks.search import limit_to_one_thread, measure_million


def run_benchmark() -> Iterator[Measurement]:
    with limit_to_one_thread():
        yield from measure_million()
