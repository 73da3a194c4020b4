"""Prints the schema of the stored data: tables, eviction stubs and model files.

Class names do not reach the disk, and are omitted. Renew the snapshot with:

    python -m tests.maintenance.stored_schema > tests/maintenance/formats/schema.txt
"""

from datetime import date

import msgspec
import msgspec.inspect as types
import numpy as np

from dicomnode.storage import table_registry
from dicomnode.storage.backfills import BackfillRequest, BackfillState
from dicomnode.storage.eviction_files import STUB_SUFFIX, EvictionStub
from dicomnode.storage.retained_files import RETAINED_SUFFIX, RetainedFile
from dicomnode.storage.tables import BaseTable, SecondaryIndex, Table
from retrieval.model import SHIPPED_MODEL_DIRECTORY


def format_value(value):
    return msgspec.json.encode(value).decode()


def format_field(field):
    default = field.default
    if field.default_factory is not msgspec.NODEFAULT:
        default = field.default_factory()
    suffix = "" if default is msgspec.NODEFAULT else f" = {format_value(default)}"
    return f"{field.encode_name}: {format_type(field.type)}{suffix}"


def format_record(info):
    """Format a struct or dataclass, one field per line. Order matters only in an array."""
    if getattr(info, "array_like", False):
        layout = "by position"
        fields = [f"{index} {format_field(field)}" for index, field in enumerate(info.fields)]
    else:
        layout, fields = "by name", sorted(map(format_field, info.fields))
    if getattr(info, "tag", None) is not None:
        layout += f", {info.tag_field} {format_value(info.tag)}"
    body = "".join(f"\n{field}" for field in fields).replace("\n", "\n  ")
    return f"{layout} {{{body}\n}}"


def format_type(info):
    match info:
        case types.StructType() | types.DataclassType() | types.TypedDictType():
            return format_record(info)
        case types.UnionType():
            return " | ".join(map(format_type, info.types))
        case types.CollectionType():
            return f"array[{format_type(info.item_type)}]"
        case types.TupleType():
            return f"tuple[{', '.join(map(format_type, info.item_types))}]"
        case types.NamedTupleType():
            return f"tuple[{', '.join(map(format_field, info.fields))}]"
        case types.DictType():
            return f"map[{format_type(info.key_type)}, {format_type(info.value_type)}]"
        case types.LiteralType():
            return f"one of {format_value(sorted(info.values))}"
        case types.EnumType():
            return f"one of {format_value(sorted(member.value for member in info.cls))}"
    return type(info).__name__.removesuffix("Type").lower()


def list_stored_tables():
    """Include the tables of one backfill, whose names contain the hash of its parameters."""
    request = BackfillRequest("PACS", date(2021, 1, 1), date(2021, 12, 31))
    members = vars(BackfillState(request)).values()
    tables = [*table_registry.list_tables(), *(m for m in members if isinstance(m, BaseTable))]
    return sorted(tables, key=lambda table: table.name)


def format_table(table):
    if isinstance(table, SecondaryIndex):
        return f"index {table.name}: set of str"
    if not isinstance(table, Table):
        return f"table {table.name}: bytes"
    decoder = table._decode.__self__
    return f"table {table.name}: {format_type(types.type_info(decoder.type))}"


def format_model(path):
    with np.load(path) as arrays:
        keys = (f"\n  {key}: {arrays[key].ndim}-d {arrays[key].dtype.kind}" for key in arrays)
        return f"model {path.name}:{''.join(sorted(keys))}"


def format_schema():
    file_types = {STUB_SUFFIX: EvictionStub, RETAINED_SUFFIX: RetainedFile}
    files = (f"file *{key}: {format_type(types.type_info(t))}" for key, t in file_types.items())
    models = map(format_model, sorted(SHIPPED_MODEL_DIRECTORY.glob("*.npz")))
    return "\n\n".join([*map(format_table, list_stored_tables()), *files, *models])


if __name__ == "__main__":
    print(format_schema())
