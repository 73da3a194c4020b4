from datetime import date, datetime, time, timedelta, timezone

import pytest
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from dicomnode.dicom import values

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TAG = Tag(0x00091001)
CASES = [
    (values.get_string, "LO", b" two words ", "two words"),
    (values.get_string, "UN", b"A\\B\0", "A\\B"),
    (values.get_string, "CS", b"\\", ""),
    (values.get_string, "SQ", b"\xfe\xff\x00\xe0\0\0\0\0", ""),
    (values.get_strings, "CS", b"A\\\\C", ("A", "", "C")),
    (values.get_float, "DS", b" 1e3", 1000),
    (values.get_float, "DS", b"1,5 ", None),
    (values.get_float, "DS", b"inf ", None),
    (values.get_float, "DS", b"1\\2 ", None),
    (values.get_float, "US", b"\1\0\0", None),
    (values.get_floats, "UN", b"1\\-2.5", (1, -2.5)),
    (values.get_integer, "IS", b"7.0 ", 7),
    (values.get_integer, "DS", b"7.5 ", None),
    (values.get_items, "LO", b"text", ()),
    (values.get_date, "DA", b"2024.02.29", date(2024, 2, 29)),
    (values.get_date, "DA", b"00000000", None),
    (values.get_time, "TM", b"10:30:15", time(10, 30, 15)),
    (values.get_time, "TM", b"07", time(7)),
    (values.get_time, "TM", b"235960.5", time(23, 59, 59, 500_000)),
    (values.get_time, "TM", b"2500", None),
    (values.get_datetime, "DT", b"20240101", None),
    (values.get_datetime, "DT", b"202401010930", datetime(2024, 1, 1, 9, 30)),
    (
        values.get_datetime,
        "DT",
        b"2024010109-0330 ",
        datetime(2024, 1, 1, 9, tzinfo=timezone(-timedelta(hours=3.5))),
    ),
]


@pytest.mark.parametrize(("read", "vr", "encoded", "expected"), CASES)
def test_a_value_is_parsed_or_read_as_empty(read, vr, encoded, expected):
    header = Dataset({TAG: RawDataElement(TAG, vr, len(encoded), encoded, 0, False, True)})
    assert read(header, TAG) == expected
    assert not read(Dataset(), TAG)
