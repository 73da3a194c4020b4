"""Imports calipers that were exported from a PACS database: an image UID and two points a row."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import batched
from math import dist

from dicomnode.annotations.model import Mark, MarkShape, MarkTarget
from dicomnode.annotations.vocabulary import identify_site
from dicomnode.imaging.frames import MAX_FRAMES, MAX_SIDE_PIXELS
from dicomnode.labels.diagnoses import normalize_label
from dicomnode.storage.calipers import add_waiting_caliper
from dicomnode.storage.cases import ASSEMBLED_SERIES
from dicomnode.storage.catalogue import INSTANCES, Instance
from dicomnode.storage.store import Store
from dicomnode.storage.stored_marks import StoredMark, add_stored_marks
from dicomnode.storage.tables import Txn
from retrieval.cases.columns import SITE_COLUMN, is_missing
from retrieval.errors import InputError
from retrieval.spreadsheets import Spreadsheet, SpreadsheetRow

IMAGE_UID_COLUMN = (
    *("image_uid", "sop_instance_uid", "referenced_sop_instance_uid"),
    *("sop_uid", "instance_uid", "sop_iuid", "uid"),
)
_FRAME_COLUMN = ("frame", "frame_number", "referenced_frame_number")
_FINDING_COLUMN = ("finding", "label")
_UID_PATTERN = re.compile(r"[0-9]+(\.[0-9]+){2,}")
_MAX_POSITION_MM = 10_000
_ROWS_PER_TRANSACTION = 500
_ORIGIN = "caliper"


def _list_column_names(axis: str, number: int) -> tuple[str, ...]:
    end, pixel_axis = ("start", "end")[number - 1], {"x": "column", "y": "row"}.get(axis, axis)
    names = f"{axis}{number}", f"{end}_{axis}", f"{axis}_{end}", f"point{number}_{axis}"
    return *names, f"p{number}_{axis}", f"{pixel_axis}{number}"


_POINT_COLUMNS = [[_list_column_names(axis, number) for axis in "xyz"] for number in (1, 2)]
CALIPER_COLUMNS = IMAGE_UID_COLUMN, *(column for point in _POINT_COLUMNS for column in point[:2])


@dataclass
class CaliperImport:
    placed_count: int = 0  # on images that the node has
    waiting_count: int = 0
    study_uids: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)


def import_calipers(store: Store, table: Spreadsheet) -> CaliperImport:
    """Store each valid row as a reader's mark. One whose image is absent waits for it."""
    result, calipers = CaliperImport(failures=list(table.unread_sheets)), []
    for row in table:
        try:
            calipers.append((row, _parse_caliper(row)))
        except InputError as error:
            result.failures.append(str(error))
    image_uids = {caliper.mark.target.image_uids[0] for _, caliper in calipers}
    study_by_image = _find_assembled_images(store, image_uids)
    for rows in batched(calipers, _ROWS_PER_TRANSACTION, strict=False):
        with store.write() as txn:
            for row, caliper in rows:
                try:
                    _store_caliper(txn, caliper, study_by_image, result)
                except InputError as error:
                    result.failures.append(str(row.make_error(error)))
    return result


def _store_caliper(
    txn: Txn, caliper: StoredMark, study_by_image: dict[str, str], result: CaliperImport
) -> None:
    [image_uid] = caliper.mark.target.image_uids
    if instance := INSTANCES.get(txn, image_uid):
        _check_fits_image(caliper.mark.shapes[0], instance)
    if study_uid := instance.study_uid if instance else study_by_image.get(image_uid):
        add_stored_marks(txn, study_uid, [caliper])
        result.study_uids.add(study_uid)
        result.placed_count += 1
    else:
        add_waiting_caliper(txn, image_uid, caliper)
        result.waiting_count += 1


def _find_assembled_images(store: Store, image_uids: Collection[str]) -> dict[str, str]:
    """Return the study of each image whose own row has gone under the retention policy."""
    with store.read() as txn:
        unknown_uids = {uid for uid in image_uids if not INSTANCES.has(txn, uid)}
    all_series = ASSEMBLED_SERIES.scan_values(store.read) if unknown_uids else ()
    return {
        uid: stack.study_uid
        for series in all_series
        for stack in series.assembly.stacks
        for plane in stack.slices
        if (uid := plane.image.sop_instance_uid) in unknown_uids
    }


def _parse_caliper(row: SpreadsheetRow) -> StoredMark:
    """With z, the points are in patient mm; without, they are columns and rows of the image."""
    image_uid = row.get_string(IMAGE_UID_COLUMN, required=True)
    if len(image_uid) > 64 or not _UID_PATTERN.fullmatch(image_uid):
        raise row.make_error("image_uid is not a UID: digits and dots, up to 64")
    axis_count = 2 if all(is_missing(row, point[2]) for point in _POINT_COLUMNS) else 3
    points = tuple(tuple(map(row.get_float, point[:axis_count])) for point in _POINT_COLUMNS)
    values = [value for point in points for value in point]
    if axis_count == 2 and not 0 <= min(values) <= max(values) <= MAX_SIDE_PIXELS:
        raise row.make_error("the points are not pixel positions; for patient mm, add z1 and z2")
    if max(map(abs, values)) > _MAX_POSITION_MM:
        raise row.make_error(f"a coordinate is over {_MAX_POSITION_MM} mm")
    if (length := dist(*points)) < 1:
        unit = "pixels" if axis_count == 2 else "mm"
        raise row.make_error(f"the two points are only {length:.2g} {unit} apart")
    shape = MarkShape("line", points, image_uid if axis_count == 2 else "", _parse_frame(row))
    try:
        finding = normalize_label(row.get_string(_FINDING_COLUMN))
    except InputError as error:
        raise row.make_error(error) from error
    site = identify_site(row.get_string(SITE_COLUMN))
    mark = Mark(MarkTarget(image_uids=(image_uid,)), finding=finding, site=site, shapes=(shape,))
    return StoredMark(mark, "reader", origin=_ORIGIN)


def _parse_frame(row: SpreadsheetRow) -> int | None:
    if is_missing(row, _FRAME_COLUMN):
        return None
    frame = row.get_float(_FRAME_COLUMN)
    if not (frame.is_integer() and 0 <= frame <= MAX_FRAMES):
        raise row.make_error(f"frame is {frame:g}, and frames are numbered from 1")
    return int(frame) or None  # databases write 0 for a single-frame image


def _check_fits_image(shape: MarkShape, instance: Instance) -> None:
    sizes = [instance.attributes.get(keyword, "") for keyword in ("Columns", "Rows")]
    if not all(map(str.isdecimal, sizes)):
        raise InputError("image_uid is not that of an image")
    columns, rows = map(int, sizes)
    if shape.image_uid and any(x > columns or y > rows for x, y in shape.points):
        raise InputError(f"a point lies outside the image of {columns} × {rows} pixels")
