import difflib
import subprocess
import sys
from dataclasses import make_dataclass
from pathlib import Path

import msgspec
import pytest

from tests.maintenance.stored_schema import format_type

SNAPSHOT = Path(__file__).with_name("formats") / "schema.txt"
FAILURE_MESSAGE = """\
The stored schema differs from its snapshot. Existing data directories need a migration: raise
FORMAT_VERSION and add it to dicomnode/storage/migrations.py. Only these changes need none: a new
table or model, an appended field with a default, and a new name for a field stored by position.
Then renew the snapshot:

    python -m tests.maintenance.stored_schema > tests/maintenance/formats/schema.txt

"""


def test_stored_schema_matches_snapshot():
    # In a new process, since tables that other tests define are registered globally.
    command = [sys.executable, "-m", "tests.maintenance.stored_schema"]
    actual = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    lines = SNAPSHOT.read_text().splitlines(keepends=True), actual.splitlines(keepends=True)
    if difference := "".join(difflib.unified_diff(*lines, "snapshot", "actual", n=8)):
        pytest.fail(FAILURE_MESSAGE + difference, pytrace=False)


def format_example(
    class_name="Row",
    field_names=("uid", "peer"),
    array_like=True,
    nested_field=("count", int, 0),
):
    nested = make_dataclass(f"{class_name}Part", [nested_field], frozen=True)
    fields = [*((name, str) for name in field_names), ("parts", tuple[nested, ...], (nested(),))]
    struct = msgspec.defstruct(class_name, fields, array_like=array_like)
    return format_type(msgspec.inspect.type_info(struct))


@pytest.mark.parametrize(
    "change",
    [
        {"field_names": ("peer", "uid")},
        {"array_like": False},
        {"nested_field": ("total", int, 0)},
        {"nested_field": ("count", int | None, 0)},
        {"nested_field": ("count", int, 1)},
    ],
)
def test_schema_changes_with_order_layout_name_type_and_default(change):
    assert format_example(**change) != format_example()


def test_schema_omits_class_names():
    assert format_example("Renamed") == format_example()
