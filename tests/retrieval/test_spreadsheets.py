import csv
from datetime import datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retrieval import InputError, spreadsheets
from retrieval.spreadsheets import read_spreadsheet


def read_rows(path):
    table = read_spreadsheet(path, ("patient", "patient_id"), "x_min")
    return [(row.get_string(("patient", "patient_id")), row.get_float("x_min")) for row in table]


@pytest.fixture
def save_csv(tmp_path):
    def save(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "t.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        "patient,x_min\n007,1.5\nb,-1234.25",
        "patient,x_min\n007\0\0,\uff11\uff0e\uff15\n\u200bb,-1234.25",
        "\ufeffPatient ID;X Min\r\n007;1,5\r\nb;-1.234,25\r\n",
        "patient\tx_min\r\n007\t1.5\r\nb\t-1234.25\r\n".encode("utf-16"),
        "x_min\tnote\tPATIENT\r1.5\t\t007\r−1 234.25\tx\tb\r",
        "sep=;\nNodules, 2024\n\n;;\npatient;x_min;\n\n007;1,500;\n;;\nb;-1234,25;\n",
        ' patient , x_min \n "007", "15e-1"\npatient,x_min\nb,"-1,234.25"\n',
        'patient;note;x_min\n007;"two\nlines,";1.500\nb;;-1234.25\n',
    ],
)
def test_csv_dialects_give_the_same_rows(save_csv, text):
    assert read_rows(save_csv(text)) == [("007", 1.5), ("b", -1234.25)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv is empty"),
        ("title", "no column named patient or patient_id, x_min"),
        ("patient;x\n", "no column named x_min$"),
        ("patient,x_min,X min\na,1,2", "two columns are named x_min"),
        ("title\npatient,x_min\n\na,big", r"x_min is not a number \(row 4 of t.csv\)"),
        ("patient,x_min\na,1e999", "not a number"),
        ("patient,x_min\na,1_0", "not a number"),
        ("patient,x_min\na", "x_min is empty"),
        ("patient,x_min\na,1,5", "more cells than the header.*row 2"),
        ("patient;x_min\na;1,234", "ambiguous: 1,234 may be 1.234 or 1234"),
        ("patient;x_min\na;1.234\nb;1,5\nc;2.5", "ambiguous.*row 2"),
        ('patient,x_min,note\na,1,"5 cm\nb,2,', "quote is never closed.*row 2"),
        ("patient,x_min\nMüller,1".encode("cp1252"), "save it as CSV UTF-8"),
        (b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
        (b"PK\x03\x04 cut off", "not a readable Excel workbook"),
    ],
)
def test_ambiguous_or_malformed_table_is_refused(save_csv, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(save_csv(content))


def test_row_and_size_limits(save_csv, monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="too long"):
        read_rows(save_csv("patient,x_min\n" + "a,1\n" * 3))
    with (path := save_csv("")).open("wb") as file:
        file.truncate(spreadsheets.MAX_BYTES + 1)
    with pytest.raises(InputError, match="too large"):
        read_rows(path)


def test_workbook_cells_are_read_as_displayed(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet()
    for row in (["Title"], [], ["Patient", "x_min", "day"], [7, 1.234, datetime(2024, 2, 1)]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert read_rows(tmp_path / "t.xlsx") == [("007", 1.234)]
    [row] = read_spreadsheet(tmp_path / "t.xlsx", "day")
    assert (row.line, row.get_string("day")) == (4, "2024-02-01")


@given(
    st.lists(st.tuples(st.text('ab ,;|\t"\né'), st.floats(-1e20, 1e20)), max_size=4),
    st.sampled_from(spreadsheets.SEPARATORS),
)
def test_csv_writer_output_round_trips(tmp_path, rows, separator):
    rows = [(f"<{text}>", number) for text, number in rows]
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("patient", "x_min"), *rows])
    assert read_rows(tmp_path / "t.csv") == rows
