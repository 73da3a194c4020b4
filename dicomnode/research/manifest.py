"""Reading a manifest, with one lesion or PET-CT per row, and its optional table of pair scores."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from dicomnode.research.collection import CaseCollection, compute_crop_margin_mm
from dicomnode.research.patients import find_withheld_patients
from dicomnode.research.scans import CropSpool, open_ct, read_petct
from dicomnode.storage.store import Store
from retrieval import spreadsheets
from retrieval.cases import columns
from retrieval.cases.columns import IMAGE_COLUMN, LABEL_COLUMN, PATIENT_COLUMN
from retrieval.errors import InputError
from retrieval.evaluation.ground_truth import FOLD_COUNT, GroundTruth
from retrieval.geometry import Box
from retrieval.learning.cases import LazyCase
from retrieval.lesion.sampling import check_box
from retrieval.progress import ProgressCallback, ignore_progress, track_items
from retrieval.spreadsheets import ColumnName, Spreadsheet, SpreadsheetRow

PET_COLUMN = ("pet", "suv")

FIRST_COLUMN = ("a", "first", "image_a", "id_a", "image_1", "id_1", "query")
SECOND_COLUMN = ("b", "second", "image_b", "id_b", "image_2", "id_2", "hit")
SCORE_COLUMN = ("score", "similarity")
SIMILAR_COLUMN = ("similar", "alike")
SCORE_BY_WORD = {
    **dict.fromkeys(("similar", "alike", "yes", "y", "true", "1"), 100.0),
    **dict.fromkeys(("dissimilar", "not similar", "not alike", "no", "n", "false", "0"), 0.0),
}


def read_manifest(
    path: Path,
    pairs_path: Path | None = None,
    progress: ProgressCallback = ignore_progress,
    store: Store | None = None,
) -> CaseCollection:
    """Validate the manifest at `path`, then crop each lesion. PET-CTs are read on first use.

    Confidential patients are omitted, as are those on the exclusion list of `store`. Raises
    `InputError`, with the row, for invalid input.
    """
    table = spreadsheets.read_spreadsheet(path, IMAGE_COLUMN, PATIENT_COLUMN)
    if not len(table):
        raise InputError(f"{table.name} has a header but no cases")
    is_petct, rows = PET_COLUMN in table, list(table)
    if not is_petct:
        columns.require_lesion_columns(table)
    pair_columns = FIRST_COLUMN, SECOND_COLUMN, SCORE_COLUMN + SIMILAR_COLUMN
    pairs = spreadsheets.read_spreadsheet(pairs_path, *pair_columns) if pairs_path else None
    images = [columns.resolve_path(row, IMAGE_COLUMN, path.parent) for row in rows]
    pet_column = PET_COLUMN if is_petct else IMAGE_COLUMN
    pets = [columns.resolve_path(row, pet_column, path.parent) for row in rows]
    boxes = [] if is_petct else [_locate_lesion(row, path.parent) for row in rows]
    truth = _parse_ground_truth(table, pairs)
    notes = _describe_unused_columns(table, truth) + _describe_shared_scans(rows, truth)
    notes += table.unread_sheets + (() if pairs is None else pairs.unread_sheets)
    scans = [(row.get_string(PATIENT_COLUMN), images[n], pets[n]) for n, row in enumerate(rows)]
    withheld = find_withheld_patients(scans, store, progress)
    included = [n for n, patient in enumerate(truth.patients) if patient not in withheld]
    if withheld:
        locations = (row.location for n, row in enumerate(rows) if truth.patients[n] in withheld)
        notes += (f"Left out as confidential or excluded: rows {', '.join(locations)}.",)
        try:
            _check_ground_truth(truth := truth.subset(included), table, pairs)
        except InputError as error:
            raise InputError(f"{error}. {notes[-1]}") from error
    if is_petct:
        cases = [LazyCase(partial(read_petct, images[n], pets[n]), str(rows[n])) for n in included]
        return CaseCollection("petct", cases, truth, notes)
    lesions = _load_lesions([(rows[n], images[n], boxes[n]) for n in included], progress)
    return CaseCollection("lesion", lesions, truth, notes)


def _locate_lesion(row: SpreadsheetRow, directory: Path) -> Box:
    if columns.has_box(row):
        return columns.parse_box(row)
    if len(masks := columns.read_masks(row, directory)) > 1:
        raise row.make_error(f"the mask has {len(masks)} lesions: give each a row with its box")
    return masks[0].bounds


def _load_lesions(
    lesions: Sequence[tuple[SpreadsheetRow, Path, Box]], progress: ProgressCallback
) -> list[LazyCase[Box]]:
    """Crop each of `lesions`, opening each scan only once."""
    indices_by_scan: dict[tuple[Path, str], list[int]] = {}
    for index, (row, image, _) in enumerate(lesions):
        indices_by_scan.setdefault((image, row.get_string("series")), []).append(index)
    spool, cases = CropSpool(), {}
    for scan, indices in track_items(indices_by_scan.items(), "reading scans", progress):
        row = lesions[indices[0]][0]
        try:
            read_crop = open_ct(*scan)
            for index in indices:
                row, _, box = lesions[index]
                check_box(crop := read_crop(box, compute_crop_margin_mm(box)), box)
                cases[index] = LazyCase(spool.add_crop(crop, box), str(row))
        except InputError as error:
            raise row.make_error(error) from error
    return [cases[index] for index in range(len(lesions))]


def _parse_ground_truth(table: Spreadsheet, pairs: Spreadsheet | None) -> GroundTruth:
    patients = [row.get_string(PATIENT_COLUMN, required=True).casefold() for row in table]
    labels = [columns.parse_term(row, LABEL_COLUMN) for row in table]
    names = columns.list_rating_names(table)
    truth = GroundTruth(
        np.array(patients),
        np.array(labels) if any(labels) else None,
        np.array([columns.parse_ratings(row, names) for row in table]) if names else None,
        tuple(names),
        {} if pairs is None else _parse_pair_scores(pairs, table),
    )
    _check_ground_truth(truth, table, pairs)
    return truth


def _check_ground_truth(truth: GroundTruth, table: Spreadsheet, pairs: Spreadsheet | None) -> None:
    if (count := truth.count_patients()) < FOLD_COUNT:
        raise InputError(f"too few patients: {table.name} has {count}, and {FOLD_COUNT} are needed")
    if truth.kind != "none":
        try:
            truth.check_informative()
        except InputError as error:
            raise InputError(f"{error} ({pairs.name if pairs else table.name})") from error


def _describe_shared_scans(rows: Sequence[SpreadsheetRow], truth: GroundTruth) -> tuple[str, ...]:
    owners: dict[tuple[str, str], tuple[str, SpreadsheetRow]] = {}
    for row, patient in zip(rows, truth.patients, strict=True):
        scan = row.get_string(IMAGE_COLUMN), row.get_string("series")
        owner, first_row = owners.setdefault(scan, (patient, row))
        if owner != patient:
            locations = f"rows {first_row.location} and {row.location}"
            return (f"One scan has two patients ({locations}): scores may be too high.",)
    return ()


def _describe_unused_columns(table: Spreadsheet, truth: GroundTruth) -> tuple[str, ...]:
    known: list[ColumnName] = [IMAGE_COLUMN, PET_COLUMN, PATIENT_COLUMN, LABEL_COLUMN]
    known += [columns.MASK_COLUMN, columns.MASK_VALUE_COLUMN, columns.SITE_COLUMN]
    known += ["id", "series", *columns.BOX_COLUMNS, *columns.RATING_COLUMNS, *truth.rating_names]
    unused: dict[str, None] = {}
    for sheet in table.sheets:
        used = {sheet.find_column(column) for column in known}
        unused |= {name: None for i, name in enumerate(sheet.header) if name and i not in used}
    note = f"Columns not used: {', '.join(unused)}. To use one as a rating, name it rating_..."
    return (note,) if unused else ()


def _parse_pair_scores(table: Spreadsheet, manifest: Spreadsheet) -> dict[tuple[int, int], float]:
    """Return scores from 0 to 100 by pair of case indices, averaged over repeated pairs.

    `table` names a case by its `id` or `image` in `manifest`, as written there.
    """
    indices_by_name: dict[str, set[int]] = {}
    for index, row in enumerate(manifest):
        for name in (row.get_string("id"), row.get_string(IMAGE_COLUMN)):
            indices_by_name.setdefault(name.replace("\\", "/"), set()).add(index)

    def find_case(row: SpreadsheetRow, column: tuple[str, ...]) -> int:
        indices = indices_by_name.get(row.get_string(column, required=True).replace("\\", "/"))
        if not indices:
            raise row.make_error(f"case {column[0]} is no id or image of the manifest")
        if (count := len(indices)) > 1:
            raise row.make_error(f"case {column[0]} names {count} rows: give each its own 'id'")
        return min(indices)

    scores: dict[tuple[int, int], list[float]] = {}
    for row in table:
        a, b = sorted((find_case(row, FIRST_COLUMN), find_case(row, SECOND_COLUMN)))
        scores.setdefault((a, b), []).append(_parse_score(row))
    if not scores:
        raise InputError(f"{table.name} has a header but no pairs")
    return {pair: fmean(pair_scores) for pair, pair_scores in scores.items()}


def _parse_score(row: SpreadsheetRow) -> float:
    if SCORE_COLUMN in row.sheet:
        if not 0 <= (score := row.get_float(SCORE_COLUMN)) <= 100:
            raise row.make_error(f"the score is {score:g}, not from 0 to 100")
        return score
    word = row.get_string(SIMILAR_COLUMN, required=True).casefold()
    if word not in SCORE_BY_WORD:
        raise row.make_error("similar must be yes or no")
    return SCORE_BY_WORD[word]
