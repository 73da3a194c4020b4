"""Writes synthetic NIfTI images, masks and manifests."""

import csv

import nibabel
import numpy as np

from retrieval import Volume
from tests.retrieval.balls import make_ball


def save_nifti(volume, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    ras = np.diag([-1, -1, 1, 1]) @ volume.affine
    nibabel.save(nibabel.Nifti1Image(volume.voxels, ras), path)
    return str(path)


def save_ball(image_path, mask_path, radius_mm=6, hu=40):
    """Write a ball in lung and its mask, and return its box."""
    ct, box = make_ball(radius_mm, hu)
    centres_mm = ct.to_mm(np.moveaxis(np.indices(ct.voxels.shape), 0, -1))
    mask = np.linalg.norm(centres_mm / (1, 0.9, 0.8), axis=-1) <= radius_mm
    save_nifti(ct, image_path)
    save_nifti(Volume(mask.astype(np.uint8), ct.affine), mask_path)
    return box


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row))
        writer.writeheader()
        writer.writerows(rows)
    return path
