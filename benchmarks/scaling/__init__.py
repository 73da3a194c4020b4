"""Every feature at ten times its usual size, beside the same at the usual size.

A ratio of 0.1× or more means that the work grows no faster than its input. The time at the usual
size shows the fixed costs: a command's includes the start of its process. Each module of this
package states its inputs. `python -m benchmarks.scaling PART...` runs some of them.
"""

from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measurement import Measurement
from dicomnode.indexing.worker_tasks import warm_up_worker
from dicomnode.settings.sections import IndexSettings
from retrieval.index import warm_up

PARTS = ("library", "linking", "tracks", "detections", "archive")


def run_benchmark(parts: Iterable[str] = PARTS) -> Iterator[Measurement]:
    warm_up()  # so that compiled code is cached
    warm_up_worker(IndexSettings().methods)
    for part in parts:
        baseline, tenfold = _measure_part(part, 1), _measure_part(part, 10)
        for (_, baseline_s), (work, tenfold_s) in zip(baseline, tenfold, strict=True):
            yield Measurement(work, tenfold_s, "a tenth", baseline_s)


def _measure_part(part: str, factor: int) -> list[tuple[str, float]]:
    with TemporaryDirectory() as directory:
        module = import_module(f"{__name__}.{part}")
        return list(module.measure_at_scale(Path(directory), factor))
