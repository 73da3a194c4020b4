"""What one study costs in backfill time, files and catalogue, for sizing a machine."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.copies import copy_marked_ct, copy_petct
from benchmarks.measurement import Measurement, measure_seconds
from dicomnode.storage.catalogue import INSTANCES
from tests.running_node import RunningNode

STUDY_COUNT = 12


def run_benchmark() -> Iterator[Measurement]:
    for kind, copy in (("marked CT", copy_marked_ct), ("PET-CT", copy_petct)):
        with TemporaryDirectory() as name:
            node, archive = RunningNode(Path(name, "node"), workers=2), Path(name, "archive")
            for number in range(STUDY_COUNT):
                copy(archive / str(number))
            elapsed_s = measure_seconds(partial(node.run_command, "backfill", archive))
            yield Measurement(
                f"Backfill of a {kind} from a directory",
                elapsed_s / STUDY_COUNT,
                note=_describe_disk_usage(node),
            )


def _describe_disk_usage(node: RunningNode) -> str:
    with node.open_store() as store, store.read() as txn:
        images, files = (
            INSTANCES.count(txn),
            sum(instance.size for instance in INSTANCES.values(txn)),
        )
        records, trees = (_count_bytes(txn.stat(db)) for db in (store.records, store.trees))
    return (
        f"{images // STUDY_COUNT} objects of {files / STUDY_COUNT / 1e6:.0f} MB in all; "
        f"catalogue {records / STUDY_COUNT / 1e3:.0f} kB, trees {trees / STUDY_COUNT / 1e3:.0f} kB"
    )


def _count_bytes(stat: dict[str, int]) -> int:
    return stat["psize"] * (stat["branch_pages"] + stat["leaf_pages"] + stat["overflow_pages"])
