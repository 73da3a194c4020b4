"""Score the site network: `python -m training.sites.evaluation DATA_DIRECTORY`.

It uses the six held-out scans of `organs`, with their model-made labels, and real lesions. Inserted
lesions are synthetic spheres of 8 to 60 mm, centred inside an organ. The decision rules were tuned
on these scans, and trials in one scan are correlated, so the figures are rough and optimistic.
Each mark gets a site map of its own, from the slices that the node would decode for it.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.distance import pdist, squareform

from retrieval.cases.nifti import read_nifti
from retrieval.geometry import Box, Point, Volume, select_thinned_indices
from retrieval.lesion.sampling import MAX_WIDTH_MM
from retrieval.model import SHIPPED_MODEL_DIRECTORY
from retrieval.networks import Network
from retrieval.sites.classes import TISSUES_BY_SITE, VOXEL_MM, Tissue
from retrieval.sites.site_map import (
    CONTEXT_STEP_MM,
    DETAIL_MM,
    SIDE_AND_LOBE,
    Location,
    SiteMap,
    compute_site_map,
)
from training.outline.dataset import compute_patient_fold, read_rows
from training.sites.dataset import (
    TEST_FOLD,
    LabelledScan,
    load_scans,
    read_box,
)

type Trial = tuple[str, str, str]
"""The table row, the expected answer and the actual one."""

BOXES_PER_SITE = 20
INSERTION_ROUNDS = 10
CONFUSABLE_COUNT = 4
CROP_MARGIN_MM = 20.0
SLAB_MM = 15.0

_STRUCTURES = {
    "great vessel": [Tissue.GREAT_VESSEL],
    "heart": [Tissue.HEART],
    "liver": [Tissue.LIVER],
    "kidney": TISSUES_BY_SITE["kidney"],
    "spleen": [Tissue.SPLEEN],
}
_REAL_LESION_TABLES = {
    "chest-scans": "chest-scans/findings.csv",
    "body-lesions crops": "body-lesions/lesions.csv",
    "lidc-cubes crops": "lidc-cubes/lesions.csv",
}
_CONFUSABLE_DIAMETERS_MM = {
    "liver": (130, 210),
    "kidney": (45, 90),
    "spleen": (70, 130),
    "": (12, 26),
}
_MAX_DIAMETER_MM = {"lung": 40, "liver": 60, "kidney": 40, "spleen": 30, "bone": 20, "": 40}


def _thin_volume(volume: Volume, max_step_mm: float, anchor_mm: Point | None = None) -> Volume:
    """Keep the axial slices that `thin_stack` would: with that at `anchor_mm`, or the first."""
    axis = int(np.abs(volume.affine[2, :3]).argmax())
    count = volume.voxels.shape[axis]
    index = 0 if anchor_mm is None else np.clip(volume.to_indices(anchor_mm)[axis], 0, count - 1)
    selection = select_thinned_indices(abs(volume.affine[2, axis]), max_step_mm, round(index))
    if len(indices := range(count)[selection]) < 2:
        return volume
    affine = volume.affine.copy()
    affine[:, 3] += indices.start * affine[:, axis]
    affine[:, axis] *= indices.step
    return Volume(volume.voxels.take(indices, axis), affine)


def _compute_mark_map(volume: Volume, box: Box, network: Network) -> SiteMap:
    near = _thin_volume(volume, VOXEL_MM)
    detail = near.crop(box.padded((MAX_WIDTH_MM, MAX_WIDTH_MM, DETAIL_MM)))
    context = _thin_volume(near, CONTEXT_STEP_MM, box.centre)
    return compute_site_map(context, [box], network=network, detail=detail)


def _find_site_masks(scan: LabelledScan) -> dict[str, NDArray[np.bool_]]:
    """Return the interior of each site, and under "" that of all other soft tissue."""
    masks = {site: np.isin(scan.tissues, tissues) for site, tissues in TISSUES_BY_SITE.items()}
    is_other = ~np.any(list(masks.values()), axis=0) & (scan.volume.voxels > -150)
    # Unlabelled tissue of organ density may be an organ that the labels lack, but is mostly not.
    masks[""] = is_other & (scan.alternatives & (1 << Tissue.BONE) == 0)
    interiors = {site: ndimage.binary_erosion(mask) for site, mask in masks.items()}
    return {site: mask for site, mask in interiors.items() if mask.sum() >= 200}


def _draw_box(
    scan: LabelledScan, mask: NDArray[np.bool_], site: str, rng: np.random.Generator
) -> tuple[Box, Tissue]:
    index = np.unravel_index(rng.choice(np.flatnonzero(mask)), mask.shape)
    centre = scan.volume.to_mm(index)
    radius = rng.uniform(8, _MAX_DIAMETER_MM[site]) / 2
    return Box(centre - radius, centre + radius), Tissue(scan.tissues[index])


def _build_lines(box: Box) -> list[NDArray[np.float64]]:
    """Return three diameters of the axial ellipse in `box`."""
    angles = np.radians([0, 60, 120])
    radii = np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]) * box.widths / 2
    return [np.array([box.centre - radius, box.centre + radius]) for radius in radii]


def _score_location(group: str, site: str, tissue: Tissue, actual: Location) -> Iterator[Trial]:
    yield f"{group}: {site or 'other tissue'}", site, actual.site
    if site and actual.site == site and tissue in SIDE_AND_LOBE:
        side, lobe = SIDE_AND_LOBE[tissue]
        yield f"{group}: side of {site}", side, actual.side
        if lobe:
            yield f"{group}: lobe", lobe, actual.lobe


def _score_lesion_marks(group: str, site_map: SiteMap, box: Box) -> Iterator[Trial]:
    for points in (*_build_lines(box), box.corners):
        yield f"No lesion: mark on {group}", "", site_map.find_normal_structure(points)


def _score_partial_views(volume: Volume, box: Box, site: str, network: Network) -> Iterator[Trial]:
    slab = Box(box.centre, box.centre).padded((1000, 1000, SLAB_MM / 2))
    for name, region in (("Crop", box.padded(CROP_MARGIN_MM)), ("Slab", slab)):
        actual = _compute_mark_map(volume.crop(region), box, network).locate(box).site
        yield (
            f"{name} of an inserted lesion: {'five sites' if site else 'other tissue'}",
            site,
            actual,
        )


def _insert_lesion(
    scan: LabelledScan, hu: NDArray[Any], box: Box, site: str, rng: np.random.Generator
) -> None:
    """Paint a noisy sphere into `hu`. It replaces its own organ and unlabelled soft tissue."""
    start, stop = np.round(scan.volume.to_indices([box.low, box.high])).astype(int)
    start = np.maximum(start - 1, 0)
    window = tuple(slice(low, high + 2) for low, high in zip(start, stop, strict=True))
    indices = np.moveaxis(np.indices(hu[window].shape), 0, -1) + start
    depth_mm = box.widths[0] / 2 - np.linalg.norm(scan.volume.to_mm(indices) - box.centre, axis=-1)
    tissues = scan.tissues[window]
    replaceable = np.isin(tissues, TISSUES_BY_SITE.get(site, []))
    replaceable |= (tissues == Tissue.OTHER) & (hu[window] > -200)
    opacity = np.clip(depth_mm / VOXEL_MM + 0.5, 0, 1) * replaceable
    hu[window] += opacity * (rng.normal(rng.uniform(10, 100), 12, opacity.shape) - hu[window])


def _draw_caliper(
    scan: LabelledScan, tissues: list[Tissue], rng: np.random.Generator
) -> NDArray[np.float64] | None:
    """Return the longest diameter of a structure's largest section, on one of its larger slices."""
    mask = np.isin(scan.tissues, tissues)
    areas = mask.sum(axis=(1, 2))
    if mask.sum() < 2000 or scan.lesions[mask].any():
        return None
    fraction = 0.1 if Tissue.GREAT_VESSEL in tissues else 0.7
    z = rng.choice(np.flatnonzero(areas >= fraction * areas.max()))
    components, _ = ndimage.label(mask[z])
    section = components == np.bincount(components[mask[z]]).argmax()
    edge = np.argwhere(section & ~ndimage.binary_erosion(section))
    ends = np.unravel_index(squareform(pdist(edge)).argmax(), (len(edge), len(edge)))
    return scan.volume.to_mm([(z, *edge[end]) for end in ends])


def _score_confusable_lesions(
    scan: LabelledScan,
    masks: dict[str, NDArray[np.bool_]],
    network: Network,
    rng: np.random.Generator,
) -> Iterator[Trial]:
    """Yield marks on lesions as large as their organ, and on lymph nodes beside a great vessel."""
    is_vessel = scan.tissues == Tissue.GREAT_VESSEL
    is_near_vessel = ndimage.maximum_filter(is_vessel, 7) & ~ndimage.maximum_filter(is_vessel, 5)
    masks = masks | {"": masks[""] & is_near_vessel}
    for site, diameter_range_mm in _CONFUSABLE_DIAMETERS_MM.items():
        for _ in range(CONFUSABLE_COUNT if site in masks and masks[site].any() else 0):
            centre = _draw_box(scan, masks[site], site, rng)[0].centre
            box = Box(centre, centre).padded(rng.uniform(*diameter_range_mm) / 2)
            volume = Volume(scan.volume.voxels.astype(np.float32), scan.volume.affine)
            _insert_lesion(scan, volume.voxels, box, site, rng)
            group = f"an organ-sized lesion of the {site}" if site else "a node beside a vessel"
            yield from _score_lesion_marks(group, _compute_mark_map(volume, box, network), box)


def score_scan(scan: LabelledScan, network: Network) -> Iterator[Trial]:
    """Yield the trials on one scan of `organs`: as it is, and with inserted lesions."""
    rng = np.random.default_rng(list(scan.patient.encode()))
    masks = _find_site_masks(scan)
    for site, mask in masks.items():
        for _ in range(BOXES_PER_SITE):
            box, tissue = _draw_box(scan, mask, site, rng)
            site_map = _compute_mark_map(scan.volume, box, network)
            yield from _score_location("Box in normal tissue", site, tissue, site_map.locate(box))
    for name, tissues in _STRUCTURES.items():
        for _ in range(4):
            if (line := _draw_caliper(scan, tissues, rng)) is not None:
                site_map = _compute_mark_map(scan.volume, Box.from_points(line), network)
                yield f"No lesion: line across {name}", name, site_map.find_normal_structure(line)

    yield from _score_confusable_lesions(scan, masks, network, rng)
    for _ in range(INSERTION_ROUNDS):
        volume = Volume(scan.volume.voxels.astype(np.float32), scan.volume.affine)
        lesions: list[tuple[str, Box, Tissue]] = []
        for site, mask in masks.items():
            box, tissue = _draw_box(scan, mask, site, rng)
            if not any(box.iou(other) for _, other, _ in lesions):
                _insert_lesion(scan, volume.voxels, box, site, rng)
                lesions.append((site, box, tissue))
        for site, box, tissue in lesions:
            site_map = _compute_mark_map(volume, box, network)
            yield from _score_location("Inserted lesion", site, tissue, site_map.locate(box))
            yield from _score_lesion_marks("an inserted lesion", site_map, box)
            yield from _score_partial_views(volume, box, site, network)


def _get_expected_site(row: dict[str, str]) -> str:
    site = row.get("site", "lung")
    return site if site in TISSUES_BY_SITE else ""


def score_real_lesions(
    name: str, volume: Volume, rows: list[dict[str, str]], network: Network, *, is_seen: bool
) -> Iterator[Trial]:
    """Yield the trials on the lesions of one image, which `rows` of a lesion table describe."""
    group = "Real, training patients" if is_seen else "Real"
    for row in rows:
        site_map = _compute_mark_map(volume, read_box(row), network)
        yield f"{group}: {name}", _get_expected_site(row), site_map.locate(read_box(row)).site
        if "crop" not in name:  # a crop never gives a normal structure
            yield from _score_lesion_marks("a real lesion", site_map, read_box(row))


def _group_rows(table: Path, column: str) -> dict[str, list[dict[str, str]]]:
    groups = defaultdict(list)
    for row in read_rows(table):
        groups[row[column]].append(row)
    return groups


def score_network(data_directory: Path, network: Network) -> Iterator[Trial]:
    scans = load_scans(data_directory)
    seen = {scan.patient for scan in scans if compute_patient_fold(scan.patient) != TEST_FOLD}
    tumours = _group_rows(data_directory / "body-lesions/lesions.csv", "patient")
    for scan in scans:
        is_seen = scan.patient in seen
        if not is_seen:
            yield from score_scan(scan, network)
        if rows := tumours.get(scan.patient):
            name = "body-lesions in whole scans"
            yield from score_real_lesions(name, scan.volume, rows, network, is_seen=is_seen)
    for name, table in _REAL_LESION_TABLES.items():
        path = data_directory / table
        for image, rows in _group_rows(path, "image").items():
            volume, is_seen = read_nifti(path.parent / image), rows[0]["patient"] in seen
            yield from score_real_lesions(name, volume, rows, network, is_seen=is_seen)


def print_table(trials: Iterable[Trial]) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, expected, actual in trials:
        counts[name]["right" if actual == expected else "wrong" if actual else "unsure"] += 1
    print("| Test | Count | Right | Unsure | Wrong |\n|---|---|---|---|---|")
    for name, count in sorted(counts.items()):
        fractions = (f"{count[key] / count.total():.1%}" for key in ("right", "unsure", "wrong"))
        print(f"| {name} | {count.total()} | {' | '.join(fractions)} |")


def print_timing(data_directory: Path, network: Network) -> None:
    seconds = []
    for path in sorted((data_directory / "chest-scans/images").iterdir()):
        volume = read_nifti(path)
        start = time.process_time()
        box = Box(volume.bounds.centre, volume.bounds.centre).padded(10)
        _compute_mark_map(volume, box, network).locate(box)
        seconds.append(time.process_time() - start)
    print(f"\nCPU seconds per chest: median {np.median(seconds):.2f}, maximum {max(seconds):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--network", type=Path, default=SHIPPED_MODEL_DIRECTORY / "sites.onnx")
    options = parser.parse_args()
    network = Network(options.network)
    print_table(score_network(options.data_directory, network))
    print_timing(options.data_directory, network)


if __name__ == "__main__":
    main()
