"""Only the storage package writes tables. Other packages call its functions."""

import ast
from pathlib import Path

import pytest

import dicomnode

PACKAGE_DIRECTORY = Path(dicomnode.__file__).parent
TABLE_WRITERS = {"put", "put_or_delete", "delete", "add", "remove", "clear"}
RECORD_WRITERS = {"put_record", "delete_record"}
TRANSACTION_WRITERS = {"put", "delete", "replace", "pop", "drop"}


def is_transaction(expression):
    """By convention, the name of every LMDB transaction ends in `txn`."""
    return ast.unparse(expression).endswith("txn")


def is_table_write(node):
    match node:
        case ast.Attribute(attr=method) if method in RECORD_WRITERS:
            return True
        case ast.Attribute(value=receiver, attr=method):  # also a method passed as a callback
            if is_transaction(receiver):
                return method in TRANSACTION_WRITERS
            return method in TABLE_WRITERS and ast.unparse(receiver).split(".")[-1] in TABLE_NAMES
        case ast.Call(func=ast.Attribute(attr=method), args=[first, *_]):
            return method in TABLE_WRITERS and is_transaction(first)
    return False


def find_table_writes(source):
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if is_table_write(node)})


def list_table_constants():
    return {
        ast.unparse(statement.targets[0])
        for path in (PACKAGE_DIRECTORY / "storage").glob("*.py")
        for statement in ast.parse(path.read_text()).body
        if isinstance(statement, ast.Assign) and "rebuild=" in ast.unparse(statement.value)
    }


TABLE_NAMES = list_table_constants()


@pytest.mark.parametrize(
    ("source", "is_write"),
    [
        ("JOBS.put(txn, key, job)", True),
        ("self._table.delete(write_txn, key)", True),
        ("delete_rows(keys, job_queue.JOBS.delete)", True),
        ("table.delete_record(copy, key)", True),
        ("txn.drop(database)", True),
        ("JOBS.get(txn, key)", False),
        ("uids.add(uid)", False),
    ],
)
def test_table_writes_are_detected(source, is_write):
    assert bool(find_table_writes(source)) == is_write


def test_no_other_package_writes_a_table():
    writes = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line_number}"
        for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        if not path.is_relative_to(PACKAGE_DIRECTORY / "storage")
        for line_number in find_table_writes(path.read_text())
    ]
    assert not writes, f"move these writes into a function of dicomnode.storage: {writes}"
