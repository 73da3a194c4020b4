"""HSM of a real PET-CT, from volumes to descriptor, against only the direct Gabor convolutions."""

from collections.abc import Callable, Iterator
from time import process_time

import numpy as np
from scipy import ndimage

import retrieval
from benchmarks.measurement import Measurement
from dicomnode.research.scans import read_petct
from retrieval.geometry import Volume
from retrieval.petct.thorax import find_thorax
from retrieval.petct.words import build_gabor_kernels
from tests.prerequisites import DATA_DIRECTORY

PAIRS = 40
TIMED_PAIRS = 2
"""A convolution takes the same time on any image of one size, so the rest is multiplied out."""


def load_real_petct() -> tuple[Volume, Volume]:
    directory = DATA_DIRECTORY / "petct" / "acrin-nsclc-042"
    return read_petct(directory / "ct", directory / "pet")


def run_benchmark() -> Iterator[Measurement]:
    """Yield one row for each size of slice at which the peer might work. Times are CPU seconds."""
    ct, suv = load_real_petct()
    hsm = retrieval.method("hsm")
    ours_s = min(_measure_cpu_seconds(lambda: hsm.describe(ct, suv)) for _ in range(5))
    peers = {
        "CT and PET at the CT's size": (ct.voxels, ct.voxels),
        "each as scanned": (ct.voxels, suv.voxels),
        "the thorax on HSM's own grid": (find_thorax(ct, suv).hu,) * 2,
    }
    for grid, pair in peers.items():
        peer_s = sum(map(_measure_convolutions, pair))
        sizes = " and ".join("{}×{}".format(*images.shape[1:]) for images in pair)
        peer = f"48 SciPy convolutions for {PAIRS} slice pairs of {sizes}"
        yield Measurement("HSM of a PET-CT", ours_s, peer, peer_s, "50×", grid)


def _measure_convolutions(images: np.ndarray) -> float:
    timed = images[len(images) // 2 :][:TIMED_PAIRS].astype(np.float32)
    seconds = _measure_cpu_seconds(
        lambda: [ndimage.convolve(i, kernel) for i in timed for kernel in build_gabor_kernels()]
    )
    return seconds * PAIRS / TIMED_PAIRS


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    start = process_time()
    function()
    return process_time() - start
