import json
import subprocess
import sys

LISTING = """
import gc, importlib, json, pkgutil
import dicomnode
from dicomnode.storage.table_registry import list_tables
from dicomnode.storage.tables import BaseTable

listed = [table.name for table in list_tables()]
for module in pkgutil.walk_packages(dicomnode.__path__, "dicomnode."):
    source = module.module_finder.find_spec(module.name).loader.get_source(module.name)
    if "storage.tables import" in source:
        importlib.import_module(module.name)
print(json.dumps([listed, [item.name for item in gc.get_objects() if isinstance(item, BaseTable)]]))
"""


def test_every_table_has_a_unique_name_and_is_listed():
    listed, defined = json.loads(subprocess.check_output([sys.executable, "-c", LISTING]))
    assert listed == sorted(defined), "storage/table_registry.py must import each table's module"
