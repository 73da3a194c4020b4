"""`load_cases`: the lesions of a manifest, or of a directory of NIfTI images and masks."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import isnan
from os import PathLike
from pathlib import Path

from retrieval.cases import columns
from retrieval.cases.directory import ScanFiles, group_scan_files
from retrieval.cases.masks import read_lesion_masks
from retrieval.cases.nifti import is_nifti, read_nifti_ct, read_nifti_grid
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.paths import is_dir
from retrieval.progress import ProgressCallback, ignore_progress, track_items
from retrieval.spreadsheets import SpreadsheetRow, read_spreadsheet

_MAX_QUOTED_PROBLEMS = 20


@dataclass(frozen=True, eq=False)
class Case:
    """One lesion. `name` is its row or file; `mask`, if any, is boolean and cropped to it."""

    name: str
    patient: str
    image_path: Path
    box: Box
    mask: Volume | None = field(default=None, repr=False)
    label: str = ""
    site: str = ""
    ratings: Mapping[str, float] = field(default_factory=dict)

    @property
    def volume(self) -> Volume:
        """The CT in HU, read-only. Only the last one is cached, so cases need little memory."""
        try:
            return _read_cached_ct(self.image_path, self.image_path.stat().st_mtime_ns)
        except InputError as error:
            raise InputError(f"{error} ({self.name})") from error


class CaseList(list[Case]):
    """The valid cases. `problems` has one line, with the cause, for each skipped row or file."""

    def __init__(self, cases: Iterable[Case] = (), problems: Iterable[str] = ()) -> None:
        super().__init__(cases)
        self.problems = list(problems)


def load_cases(path: str | PathLike[str], *, mask_value: float | None = None) -> CaseList:
    """Return the lesions of the manifest or directory at `path`, and warn of those skipped.

    In a directory, an image and its mask share a name: `images/a.nii.gz` and `masks/a.nii.gz` (or
    `labels`, `imagesTr`, `labelsTr`), `a.nii` and `a_mask.nii`, or `a/imaging.nii` and
    `a/segmentation.nii`. Each image is then one patient, and has no label.

    `mask_value` is the voxel value of lesions, for masks that label other structures too. Raises
    InputError if no case is valid.
    """
    cases = read_cases(Path(path), mask_value)
    if cases.problems:
        lines = "\n".join(cases.problems[:_MAX_QUOTED_PROBLEMS])
        warnings.warn(f"{len(cases.problems)} skipped; see `problems`:\n{lines}", stacklevel=2)
    return cases


def read_cases(
    path: Path, mask_value: float | None = None, progress: ProgressCallback = ignore_progress
) -> CaseList:
    """As `load_cases`, without the warning."""
    cases = (_read_directory if is_dir(path) else _read_manifest)(path, mask_value, progress)
    if not cases:
        causes = "; ".join(cases.problems[:_MAX_QUOTED_PROBLEMS]) or "it is empty"
        raise InputError(f"{path.name} has no valid case: {causes}")
    return cases


@lru_cache(maxsize=1)
def _read_cached_ct(path: Path, modified_ns: int) -> Volume:
    volume = read_nifti_ct(path)
    volume.voxels.flags.writeable = False
    return volume


def _read_manifest(path: Path, mask_value: float | None, progress: ProgressCallback) -> CaseList:
    table = read_spreadsheet(path, columns.IMAGE_COLUMN, columns.PATIENT_COLUMN)
    columns.require_lesion_columns(table)
    cases, rating_names = CaseList(problems=table.unread_sheets), columns.list_rating_names(table)
    for row in track_items(list(table), "Reading the manifest", progress):
        try:
            cases += _parse_row(row, path.parent.absolute(), rating_names, mask_value)
        except InputError as error:
            cases.problems.append(str(error))
    return cases


def _parse_row(
    row: SpreadsheetRow, directory: Path, rating_names: Sequence[str], mask_value: float | None
) -> list[Case]:
    """A row with a box is one lesion. A row with only a mask is each lesion in that mask."""
    patient = row.get_string(columns.PATIENT_COLUMN, required=True)
    image_path = columns.resolve_path(row, columns.IMAGE_COLUMN, directory)
    label, site = (columns.parse_term(row, c) for c in (columns.LABEL_COLUMN, columns.SITE_COLUMN))
    values = zip(rating_names, columns.parse_ratings(row, rating_names), strict=True)
    ratings = {name: value for name, value in values if not isnan(value)}
    has_mask = not columns.is_missing(row, columns.MASK_COLUMN)
    masks = columns.read_masks(row, directory, mask_value) if has_mask else []
    box = columns.parse_box(row) if columns.has_box(row) else None
    try:
        lesions = [(box, _select_mask(masks, box))] if box else [(m.bounds, m) for m in masks]
        _check_boxes(image_path, [box for box, _ in lesions])
    except InputError as error:
        raise row.make_error(error) from error
    return [Case(str(row), patient, image_path, *item, label, site, ratings) for item in lesions]


def _select_mask(masks: Sequence[Volume], box: Box) -> Volume | None:
    best = max(masks, key=lambda mask: box.padded(0.5).iou(mask.bounds), default=None)
    if best and not box.padded(0.5).iou(best.bounds):
        raise InputError("the box misses the mask: is the box in patient mm (LPS)?")
    return best


def _check_boxes(image_path: Path, boxes: Iterable[Box]) -> None:
    if not is_nifti(image_path):
        raise InputError("the image is not NIfTI (.nii, .nii.gz)")
    grid = read_nifti_grid(image_path)
    for box in boxes:
        if not box.diagonal:
            raise InputError("the box is a single point: give the lesion's extent")
        grid.crop(box)


def _read_directory(path: Path, mask_value: float | None, progress: ProgressCallback) -> CaseList:
    cases, scans = CaseList(), group_scan_files(path.absolute())
    for name, files in track_items(scans.items(), "Reading masks", progress):
        try:
            cases += _read_scan(name or path.absolute().name, files, mask_value)
        except InputError as error:
            cases.problems.append(f"{error} ({name})")
    return cases


def _read_scan(name: str, files: ScanFiles, mask_value: float | None) -> list[Case]:
    if len(files.images) != 1 or len(files.masks) != 1:
        counts = f"{len(files.images)} and {len(files.masks)}"
        raise InputError(f"one image and one mask must share this name, not {counts}")
    masks = read_lesion_masks(files.masks[0], mask_value)
    _check_boxes(files.images[0], [mask.bounds for mask in masks])
    return [Case(name, name, files.images[0], mask.bounds, mask) for mask in masks]
