"""Descriptors to search among, made from the real scans in seeded batches that are kept on disk."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import ceil
from multiprocessing import get_context
from pathlib import Path
from zlib import crc32

import numpy as np
import pydicom
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from scipy import ndimage
from scipy.spatial.transform import Rotation

import retrieval
from dicomnode.dicom.files import find_dicom_files
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import load_volume
from retrieval import Box, Volume
from retrieval.cases.nifti import is_nifti, read_nifti
from retrieval.contract import DescriptorSpace
from retrieval.model import ModelSource
from retrieval.petct.lungs import find_chest_box
from retrieval.petct.thorax import find_thorax
from tests.prerequisites import DATA_DIRECTORY
from training.outline.dataset import read_rows

CACHE_DIRECTORY = Path(
    os.environ.get("DICOMNODE_BENCH_CACHE", Path(tempfile.gettempdir(), "dicomnode-bench"))
)
BATCH_SIZE = 1000

type Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class VectorSource:
    """Draws a batch from a scan or a group of scans. No query patient is in the index."""

    name: str
    space: DescriptorSpace
    draw: Callable[[str, np.random.Generator], Vectors]
    indexed_scans: tuple[str, ...]
    query_scans: tuple[str, ...]

    def load_vectors(self, count: int, workers: int = 1) -> Vectors:
        """Return an equal share of `count` vectors from each scan, one scan after another."""
        share = ceil(count / len(self.indexed_scans))
        numbers = range(ceil(share / BATCH_SIZE))
        scans, batch_numbers = zip(*product(self.indexed_scans, numbers), strict=True)
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            results = pool.map(self.load_batch, scans, batch_numbers)
            tracked = track(
                results, f"{self.name} vectors", len(scans), console=Console(stderr=True)
            )
            by_scan = np.split(np.concatenate(list(tracked)), len(self.indexed_scans))
        return np.concatenate([vectors[:share] for vectors in by_scan])[:count]

    def load_queries(self, count: int) -> Vectors:
        drawn = np.concatenate([self.load_batch(scan, 0) for scan in self.query_scans])
        return np.random.default_rng(0).permutation(drawn)[:count]

    def load_batch(self, scan: str, number: int) -> Vectors:
        stem = f"{scan.replace('/', '-')}-{number}"
        path = CACHE_DIRECTORY / f"{self.name}-{self.space.version}" / f"{stem}.npy"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            temp_path = path.with_suffix(f".{os.getpid()}.npy")
            np.save(temp_path, self.draw(scan, np.random.default_rng(crc32(stem.encode()))))
            temp_path.replace(path)
        return np.asarray(np.load(path))


@dataclass(frozen=True)
class ScanSet:
    """Paths below `DATA_DIRECTORY`, each of another patient."""

    indexed: tuple[str, ...]
    queries: tuple[str, ...]


def _list_images(collection: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{collection}/images/{name}.nii.gz" for name in names)


TUNING_SCANS = ScanSet(
    (
        "ct/nlst-sybil/ct",
        "petct/acrin-nsclc-042/ct",
        "petct/r01-005-thighs/ct",
        *_list_images("chest-scans", "LIDC-IDRI-0018", "LIDC-IDRI-0053", "Lung_Dx-A0010"),
        *_list_images("liver-two-dates", "HCC_015_19981101"),
        *_list_images("organs", "KiTS-00015", "CRLM-CT-1140", "COVID-19-AR-16434363"),
    ),
    (
        "ct/crlm-1004",
        *_list_images("chest-scans", "LIDC-IDRI-0134"),
        *_list_images("organs", "COVID-19-AR-16434411", "HCC_010"),
    ),
)
"""The search's constants were chosen on these."""

HELD_OUT_SCANS = ScanSet(
    (
        "ct/ibsi-lung/ct",
        *_list_images("chest-scans", "LIDC-IDRI-0078", "LIDC-IDRI-0208", "Lung_Dx-G0007"),
        *_list_images("organs", "KiTS-00045", "Pediatric-CT-SEG-9D907991", "STS_042"),
        *_list_images("organs", "LCTSC-Test-S3-202", "PAT005", "case_0837"),
    ),
    (
        "ct/hcc-two-phases",
        *_list_images("chest-scans", "LIDC-IDRI-0217"),
        *_list_images("organs", "COVID-19-AR-16445138", "LCTSC-Train-S1-007"),
    ),
)
ALL_SCANS = ScanSet(TUNING_SCANS.indexed + HELD_OUT_SCANS.indexed, HELD_OUT_SCANS.queries)

NODULE_GROUP_COUNT = 11
"""The patients of `lidc-cubes` are divided into this many groups. The last gives the queries."""


def create_comb_source(scans: ScanSet = ALL_SCANS) -> VectorSource:
    space = retrieval.method("comb").space
    return VectorSource("boxes", space, _describe_random_boxes, scans.indexed, scans.queries)


def create_nodule_source() -> VectorSource:
    groups = tuple(f"lidc-cubes/{group}" for group in range(NODULE_GROUP_COUNT))
    space = retrieval.method("nodule").space
    return VectorSource("nodules", space, _describe_augmented_nodules, groups[:-1], groups[-1:])


def create_hsm_source() -> VectorSource:
    space = retrieval.method("hsm").slice_space
    indexed, queries = ("petct/acrin-nsclc-042/ct",), ("ct/nlst-sybil/ct",)
    return VectorSource("hsm", space, _describe_random_origins, indexed, queries)


def expand_vectors(vectors: Vectors, count: int) -> Vectors:
    """Return `count` semi-synthetic vectors that are distributed like `vectors`, in their order.

    Each is a real one plus half the difference between two of that one's 16 nearest neighbours in
    its batch. So the copies spread along the data's own local directions. With 5 copies of each,
    1% are duplicates; with 33, 6%; and with 100, 18%.
    """
    rng, expanded = np.random.default_rng(0), np.empty((count, vectors.shape[1]), np.float32)
    batches = np.array_split(vectors, ceil(len(vectors) / BATCH_SIZE))
    for batch, output in zip(batches, np.array_split(expanded, len(batches)), strict=True):
        scaled = batch / np.maximum(batch.std(axis=0), 1) ** 2  # damps COMB's widths in mm
        distances = np.vecdot(scaled, scaled) - 2 * scaled @ scaled.T
        rows = np.arange(len(output)) % len(batch)
        neighbours = rng.permuted(np.argpartition(distances, 16)[rows, :16], axis=1)
        output[:] = batch[rows] + (batch[neighbours[:, 0]] - batch[neighbours[:, 1]]) / 2
    return expanded


@cache
def _load_ct(scan: str) -> Volume:
    if is_nifti(path := DATA_DIRECTORY / scan):
        return read_nifti(path)
    datasets = {
        image.SOPInstanceUID: image for image in map(pydicom.dcmread, find_dicom_files([path]))
    }
    return load_volume(assemble_series(list(datasets.values())).stacks[0], datasets.__getitem__)


def _sample_points(
    ct: Volume, hu: tuple[int, int], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Return BATCH_SIZE random positions, in patient mm, whose value lies in the range `hu`."""
    indices = rng.integers(ct.voxels.shape, size=(100 * BATCH_SIZE, 3))
    values = ct.voxels[*indices.T]
    return ct.to_mm(indices[(hu[0] <= values) & (values <= hu[1])][:BATCH_SIZE])


def _describe_random_boxes(scan: str, rng: np.random.Generator) -> Vectors:
    """Describe boxes about 6 to 60 mm wide, centred anywhere but in air."""
    ct, comb = _load_ct(scan), retrieval.method("comb")
    halves_mm = 3 * 10 ** rng.random((BATCH_SIZE, 1)) * rng.uniform(0.7, 1.3, (BATCH_SIZE, 3))
    centres_mm, bounds = _sample_points(ct, (-900, 3000), rng), ct.bounds
    lows = np.maximum(centres_mm - halves_mm, bounds.low)
    highs = np.minimum(centres_mm + halves_mm, bounds.high)
    return np.array([comb.describe(ct, box) for box in map(Box, lows, highs, strict=True)])


@cache
def _load_nodules(group: str) -> list[tuple[Volume, NDArray[np.float64]]]:
    """Return each nodule's cube, centred on the origin, and the positions of its mask in mm."""
    collection, number = group.split("/")
    rows = read_rows(DATA_DIRECTORY / collection / "lesions.csv")
    patients = sorted({row["patient"] for row in rows})[int(number) :: NODULE_GROUP_COUNT]
    nodules = []
    for row in (row for row in rows if row["patient"] in patients):
        ct, mask = (read_nifti(DATA_DIRECTORY / collection / row[c]) for c in ("image", "mask"))
        points_mm = mask.to_mm(np.argwhere(mask.voxels))
        ct = ct.crop(Box.from_points(points_mm).padded(10))
        affine = ct.affine.copy()
        affine[:3, 3] -= points_mm.mean(axis=0)
        nodules.append((Volume(ct.voxels, affine), points_mm - points_mm.mean(axis=0)))
    return nodules


def _describe_augmented_nodules(group: str, rng: np.random.Generator) -> Vectors:
    """Describe real nodules, each changed at random in shape, density, acquisition and mark.

    It is rotated in three dimensions, scaled by 0.7 to 1.4, and stretched by up to 15% on each
    axis. Its contrast to air is scaled by 0.8 to 1.1. It is blurred by a sigma of up to 0.8 voxels,
    and gets up to 40 HU of noise. Each face of its box is displaced by a sigma of 5% of the width.
    """
    nodules, method, drawn = _load_nodules(group), retrieval.method("nodule"), []
    for index in rng.integers(len(nodules), size=BATCH_SIZE):
        ct, points_mm = nodules[index]
        scales = 1.4 ** rng.uniform(-1, 1) * rng.uniform(0.85, 1.15, 3)
        transform = np.eye(4)
        transform[:3, :3] = Rotation.random(rng=rng).as_matrix() * scales
        hu = (ct.voxels + np.float32(1000)) * rng.uniform(0.8, 1.1) - 1000
        hu = ndimage.gaussian_filter(hu, rng.uniform(0, 0.8))
        hu += rng.uniform(0, 40) * rng.standard_normal(hu.shape, np.float32)
        box = Box.from_points(points_mm @ transform[:3, :3].T).padded(0.5)
        low, high = [box.low, box.high] + rng.normal(0, 0.05, (2, 3)) * box.widths
        drawn.append(method.describe(Volume(hu, transform @ ct.affine), Box(low, high)))
    return np.array(drawn)


@cache
def _load_chest(scan: str) -> Volume:
    chest = _load_ct(scan).crop(find_chest_box(_load_ct(scan)))
    steps = np.maximum(np.round(2 / chest.spacing), 1).astype(int)  # HSM works on 2 mm pixels
    voxels = ndimage.uniform_filter(chest.voxels, steps)[:: steps[0], :: steps[1], :: steps[2]]
    return Volume(voxels, chest.affine * [*steps, 1])


def _describe_random_origins(scan: str, rng: np.random.Generator) -> Vectors:
    """Describe slices of a semi-synthetic PET-CT, each around a random origin.

    The chest is a real CT, stretched at random. Its PET is painted: uptake by density, three hot
    spots, and noise.
    """
    chest = _load_chest(scan)
    ct = Volume(chest.voxels, np.diag([*rng.uniform(0.85, 1.15, 3), 1]) @ chest.affine)
    suv = np.interp(ct.voxels, (-1000, -100, 50), (0.2, 0.6, 1.8)) * rng.uniform(0.7, 1.3)
    positions_mm = ct.to_mm(np.moveaxis(np.indices(suv.shape), 0, -1))
    for centre_mm in _sample_points(ct, (-850, -600), rng)[:3]:
        inside = np.linalg.norm(positions_mm - centre_mm, axis=-1) < rng.uniform(8, 35)
        suv[inside] = rng.uniform(4, 20)
    suv = ndimage.gaussian_filter(suv * rng.gamma(4, 1 / 4, suv.shape), 3 / ct.spacing)

    thorax, hsm = find_thorax(ct, Volume(suv, ct.affine)), retrieval.method("hsm")
    codebook, inside, drawn = ModelSource()["hsm"], thorax.layout.inside, []
    for _ in range(ceil(BATCH_SIZE / len(inside))):
        chosen = (rng.random(inside.shape) * inside).reshape(len(inside), -1).argmax(axis=1)
        origins = np.column_stack(np.unravel_index(chosen, inside.shape[1:]))
        layout = replace(thorax.layout, origins=origins)
        drawn.append(
            hsm.compute_slice_descriptors(codebook, layout, thorax.compute_cached(hsm.extract))
        )
    return np.concatenate(drawn, dtype=np.float32)[:BATCH_SIZE]
