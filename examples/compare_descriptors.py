"""Scores a descriptor of your own beside NODULE and chance, on the cases of a manifest.

Usage: python examples/compare_descriptors.py lesions.csv
"""

import sys

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

import retrieval


def compute_histogram(case: retrieval.Case) -> NDArray[np.float64]:
    """Return the fraction of the box's voxels in each of 16 bins from -1000 to 600 HU."""
    voxels = case.volume.crop(case.box).voxels
    counts, _ = np.histogram(np.clip(voxels, -1000, 600), bins=16, range=(-1000, 600))
    return np.asarray(counts / counts.sum())


def main(manifest: str) -> None:
    cases = retrieval.load_cases(manifest)
    histograms = [compute_histogram(case) for case in cases]
    comb = retrieval.method("comb")
    descriptors = [comb.describe(case.volume, case.box) for case in cases]
    results = {
        "chance": retrieval.evaluate(cases, "chance"),
        "histogram": retrieval.evaluate(cases, cdist(histograms, histograms, "cityblock")),
        "comb": retrieval.evaluate(cases, comb.compute_pairwise_distances(descriptors)),
        "nodule": retrieval.evaluate(cases, "nodule"),  # refitted if it has seen these patients
    }
    for name, measures in results.items():
        mean, low, high = measures["MAP"]
        print(f"{name:10} MAP {mean:.3f} [{low:.3f}, {high:.3f}]")


if __name__ == "__main__":
    main(sys.argv[1])
