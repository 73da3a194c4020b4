"""The columns of a manifest, and the parsers of their cells, whose errors name the row."""

from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from retrieval.cases.masks import read_lesion_masks
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.spreadsheets import (
    MISSING_VALUES,
    ColumnName,
    Spreadsheet,
    SpreadsheetRow,
    normalise_column_name,
)

IMAGE_COLUMN = ("image", "ct")
MASK_COLUMN = ("mask", "segmentation", "seg")
MASK_VALUE_COLUMN = "mask_value"
PATIENT_COLUMN = ("patient", "patient_id")
LABEL_COLUMN = ("label", "class", "diagnosis")
SITE_COLUMN = ("site", "organ")
BOX_COLUMNS = ("x_min", "y_min", "z_min", "x_max", "y_max", "z_max")
RATING_COLUMNS = ["malignancy", "lobulation", "margin", "sphericity", "spiculation", "subtlety"]
RATING_COLUMNS += ["texture", "calcified"]
"""Any other rating is named `rating_...`, since not every numeric column measures similarity."""
MAX_RATING = 10


def require_lesion_columns(table: Spreadsheet) -> None:
    missing = [column for column in BOX_COLUMNS if column not in table]
    if missing and (len(missing) < len(BOX_COLUMNS) or MASK_COLUMN not in table):
        alternative = ", nor one named mask" if len(missing) == len(BOX_COLUMNS) else ""
        raise InputError(f"{table.name} has no column named {', '.join(missing)}{alternative}")


def is_missing(row: SpreadsheetRow, column: ColumnName) -> bool:
    return row.get_string(column).casefold() in MISSING_VALUES


def has_box(row: SpreadsheetRow) -> bool:
    """Return whether the row's lesion is located by its box, rather than by its mask alone."""
    return is_missing(row, MASK_COLUMN) or not all(is_missing(row, name) for name in BOX_COLUMNS)


def resolve_path(row: SpreadsheetRow, column: tuple[str, ...], directory: Path) -> Path:
    cell_text = row.get_string(column, required=True)
    for path in (directory / cell_text, directory / cell_text.replace("\\", "/")):
        if path.exists():  # unlike `paths.exists`, it never raises with the path in the message
            return path
    # The path is not quoted, since files are often named after patients.
    raise row.make_error(f"missing {column[0]}: no such path, relative to the manifest")


def parse_box(row: SpreadsheetRow) -> Box:
    coordinates = [row.get_float(column) for column in BOX_COLUMNS]
    for axis in range(3):
        if coordinates[axis] > coordinates[axis + 3]:
            raise row.make_error(f"{BOX_COLUMNS[axis]} exceeds {BOX_COLUMNS[axis + 3]}")
    return Box(coordinates[:3], coordinates[3:])


def read_masks(row: SpreadsheetRow, directory: Path, value: float | None = None) -> list[Volume]:
    """Return the lesions in the row's mask. Its `mask_value` takes precedence over `value`."""
    path = resolve_path(row, MASK_COLUMN, directory)
    value = value if is_missing(row, MASK_VALUE_COLUMN) else row.get_float(MASK_VALUE_COLUMN)
    try:
        return read_lesion_masks(path, value)
    except InputError as error:
        raise row.make_error(error) from error


def parse_term(row: SpreadsheetRow, column: ColumnName) -> str:
    """Return a label or site in lower case, or "" if it is unknown."""
    term = " ".join(normalize("NFKC", row.get_string(column)).casefold().split()).rstrip(".")
    return "" if term in MISSING_VALUES else term


def list_rating_names(table: Spreadsheet) -> list[str]:
    """Return the rating columns that have a value in some row."""
    names = [name for name in RATING_COLUMNS if name in table]
    keys = {normalise_column_name(name) for sheet in table.sheets for name in sheet.header}
    names += sorted(key for key in keys if key.startswith("rating"))
    return [name for name in names if not all(is_missing(row, name) for row in table)]


def parse_ratings(row: SpreadsheetRow, names: Sequence[str]) -> list[float]:
    """Return one rating for each of `names`, all NaN if the case is unrated."""
    if all(is_missing(row, name) for name in names):
        return [np.nan] * len(names)
    ratings = [row.get_float(name) for name in names]
    for name, rating in zip(names, ratings, strict=True):
        # One 99 for "unknown" would stretch the scale that all the ratings share.
        if not 0 <= rating <= MAX_RATING:
            message = f"{name} is {rating:g}, and ratings are steps from 0 to {MAX_RATING}"
            raise row.make_error(message)
    return ratings
