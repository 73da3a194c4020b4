"""A running node with many synthetic lesions, whose data directory is built once and cached.

`synthetic_catalogue` has its rows. The catalogue is compacted after the build. Only the trees of
NODULE and COMB are filled, so `check` reports those of the other default methods.

The vectors are semi-synthetic and bulk-loaded: `expand_vectors` of 10,000 NODULE vectors, and of
30,000 COMB vectors from the scans that the search was tuned on. They are unrelated to a lesion's
attributes. Unlike a query of the benchmark `search`, a stored lesion has near copies in the index:
about 100 by NODULE at a million.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from rich.console import Console
from rich.progress import track

import retrieval.index
from benchmarks import search_vectors
from benchmarks.copies import copy_series
from benchmarks.search_vectors import CACHE_DIRECTORY
from benchmarks.synthetic_catalogue import LESIONS_PER_PATIENT, CatalogueWriter, get_study_uid
from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.storage import cases
from dicomnode.storage.lmdb_pages import read_snapshot
from dicomnode.storage.search_indexes import SearchIndexes, list_active_methods
from dicomnode.storage.store import META, Store, set_metadata
from retrieval import Box
from tests.web.servers import WEB_SETTINGS, WebNode

LESION_COUNT = 100_000
SLICE_COUNT = 500
QUIET_SECONDS = 1

_CATALOGUE_VERSION = 1  # raise it when `synthetic_catalogue` or the tables that it fills change
_PATIENTS_PER_COMMIT = 4000
_MAX_FREE_PAGES = 20_000
_REAL_VECTOR_COUNTS = {"comb": 30_000, "nodule": 10_000}
_SOURCES = {
    "comb": partial(search_vectors.create_comb_source, search_vectors.TUNING_SCANS),
    "nodule": search_vectors.create_nodule_source,
}
_CT_STUDY_UIDS = ("2.25.1", "2.25.2")  # uncompressed, and in JPEG-LS


@dataclass(frozen=True)
class LargeNode:
    node: WebNode
    uncompressed: Stack  # the chest CT, uncompressed
    compressed: Stack  # the same in JPEG-LS
    rng: np.random.Generator
    patient_count: int

    def sample_patients(self, count: int) -> list[int]:
        """Return the numbers of patients with a lung lesion."""
        return (2 * self.rng.integers(self.patient_count // 2, size=count)).tolist()

    def sample_studies(self, count: int) -> list[str]:
        """Return studies with a lung lesion."""
        return list(map(get_study_uid, self.sample_patients(count)))

    def sample_box(self, width_mm: float = 30, height_mm: float | None = None) -> Box:
        x, y, z = self.rng.uniform(-50, 50, 3)
        offset = (x, y, z if height_mm is None else height_mm)
        centre = np.add(offset, layout.compute_bounds(self.uncompressed).centre)
        return Box(centre - width_mm / 2, centre + width_mm / 2)


@contextmanager
def start_large_node() -> Iterator[LargeNode]:
    """Serve a temporary copy of the node with `LESION_COUNT` lesions."""
    cached = build_large_node(LESION_COUNT).node.directory
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        large = _open_large_node(shutil.copytree(cached, Path(directory, "node")), LESION_COUNT)
        with large.node:
            yield large


def build_large_node(lesion_count: int, more_settings: str = "") -> LargeNode:
    """Return the cached node, which is not started. An interrupted build continues."""
    versions = " ".join(retrieval.method(name).version for name in _SOURCES)
    key = f"{lesion_count}-{_CATALOGUE_VERSION}-{sha256(versions.encode()).hexdigest()[:8]}"
    large = _open_large_node(CACHE_DIRECTORY / f"node-{key}", lesion_count, more_settings)
    with large.node.open_store() as store:
        _add_patients(store, large)
        _load_trees(store)
        _compact_catalogue(store)
    return large


def _open_large_node(directory: Path, lesion_count: int, more_settings: str = "") -> LargeNode:
    node = WebNode(
        directory, more_settings, web=WEB_SETTINGS, quiet_seconds=QUIET_SECONDS, workers=2
    )
    if not (marker := directory / "imported").exists():
        shutil.rmtree(directory / "dicomnode-data", ignore_errors=True)
        with TemporaryDirectory(dir=CACHE_DIRECTORY) as images:
            copy_chest = partial(copy_series, "ct/nlst-sybil/ct", Path(images))
            for uid, decompress in zip(_CT_STUDY_UIDS, (True, False), strict=True):
                copy_chest(uid, SLICE_COUNT, decompress=decompress)
            node.run_command("import", images)
        marker.touch()
    with node.open_store() as store, store.read() as txn:
        stacks = [cases.list_study_stacks(txn, uid)[0] for uid in _CT_STUDY_UIDS]
    patient_count = round(lesion_count / LESIONS_PER_PATIENT)
    return LargeNode(node, *stacks, np.random.default_rng(0), patient_count)


def _add_patients(store: Store, large: LargeNode) -> None:
    with store.read() as txn:
        numbers = range(int(META.get(txn, "benchmark patients") or 0), large.patient_count)
    if not numbers:
        return
    boxes = [large.sample_box(width_mm) for width_mm in large.rng.uniform(6, 30, 500)]
    writer = CatalogueWriter(store, large.uncompressed, boxes)
    batches = list(batched(numbers, _PATIENTS_PER_COMMIT, strict=False))
    for batch in track(batches, "Synthetic patients", console=Console(stderr=True)):
        with store.write() as txn:
            writer.add_patients(txn, batch)
            set_metadata(txn, "benchmark patients", str(batch[-1] + 1))


def _compact_catalogue(store: Store) -> None:
    """Drop the free pages that the build's large commits left. Close `store` afterwards.

    A node that grew by small commits has few. LMDB would search them all to store each answer.
    """
    with read_snapshot(store.environment) as snapshot:
        free_page_count = sum(len(numbers) for _, numbers in snapshot.iterate_free_lists())
    if free_page_count > _MAX_FREE_PAGES:
        with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            store.env.copy(directory, compact=True)
            with (copy_path := Path(directory, "data.mdb")).open("rb") as file:
                os.fsync(file)
            copy_path.chmod(0o600)
            copy_path.replace(store.directory / "catalogue" / "data.mdb")


def _load_trees(store: Store) -> None:
    """Load the trees again whenever the code that lays them out has changed."""
    directory = Path(retrieval.index.__file__).parent
    sources = (directory / f"{name}.py" for name in ("bulk_loading", "keys", "pages"))
    version = sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    version += repr(_REAL_VECTOR_COUNTS)
    with store.read() as txn:
        specs = [spec for spec in list_active_methods(store, txn) if spec.name in _SOURCES]
        outdated = [spec for spec in specs if META.get(txn, f"benchmark {spec.name}") != version]
        studies = list(cases.STUDY_CASE_IDS.values(txn)) if outdated else []
    ids_by_tree = {
        True: sorted(case_id for study in studies for case_id in study.lesions),
        False: sorted(case_id for study in studies for case_id in study.detections),
    }
    for spec in outdated:
        real_vectors = _SOURCES[spec.name]().load_vectors(_REAL_VECTOR_COUNTS[spec.name])
        with store.write() as txn:
            for is_confirmed, ids in ids_by_tree.items():
                [tree] = SearchIndexes(store).open_for(spec, is_confirmed=is_confirmed).values()
                tree.clear(txn)
                tree.extend(ids, search_vectors.expand_vectors(real_vectors, len(ids)), txn)
            set_metadata(txn, f"benchmark {spec.name}", version)
