"""A small synthetic archive, with each kind of series that a backfill must fetch or skip."""

import json
from copy import deepcopy
from functools import cache

from dicomnode.storage.cases import INDEXED_CASES
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.search_indexes import find_descriptor, list_active_methods
from dicomnode.synthetic.archive import generate_lesion_case, generate_petct_case
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series, derive_uid
from dicomnode.synthetic.reports import build_report

BUSY_DAY = "20210304"
LESION_COUNT = 5
METHODS = ("size", "ehist", "hsm")


@cache
def create_lesion_scan(seed):
    return generate_lesion_case(seed, "spiculated", small=True)


def create_marked_study(name, seed=1, **fields):
    """Return a study's images, and then its report."""
    images = build_ct_series(create_lesion_scan(seed).ct, SyntheticStudy.from_name(name, **fields))
    return [*images, build_report(images, create_lesion_scan(seed).box, finding="Nodule")]


def copy_to_new_series(dataset, name, **values):
    """Return a copy of an object, in a series of its own."""
    copy = deepcopy(dataset)
    copy.update(
        {
            "SeriesInstanceUID": derive_uid(name, "series"),
            "SOPInstanceUID": derive_uid(name),
            **values,
        }
    )
    copy.file_meta.MediaStorageSOPInstanceUID = copy.SOPInstanceUID
    copy.file_meta.MediaStorageSOPClassUID = copy.SOPClassUID
    return copy


@cache
def list_expected_datasets():
    """Four marked studies share one day and time. A fifth is older, as is the PET-CT."""
    same_day_datasets = [
        instance
        for n in range(4)
        for instance in create_marked_study(f"Busy{n}", 1 + n % 2, date=BUSY_DAY)
    ]
    return [
        *same_day_datasets,
        *create_marked_study("Old", date="20190101"),
        *generate_petct_case(1, small=True).datasets,
    ]


@cache
def list_skipped_datasets():
    """Unmarked series beside a marked one, and a CT that has only a dose report."""
    *images, marks = create_marked_study("Plain", date=BUSY_DAY)
    dose = copy_to_new_series(marks, "dose", SOPClassUID="1.2.840.10008.5.1.4.1.1.88.67")
    others = [
        copy_to_new_series(list_expected_datasets()[0], f"other{n}", Modality=m)
        for n, m in enumerate(("CT", "OT", "OT"))
    ]
    return [*images[:2], dose, *others]


def list_all_datasets():
    return [*list_skipped_datasets(), *list_expected_datasets()]


def get_instance_uids(datasets):
    return {str(instance.SOPInstanceUID) for instance in datasets}


def get_stored_uids(store):
    with store.read() as txn:
        return {instance.uid for instance in INSTANCES.values(txn)}


def list_received_uids(store):
    """Return the UID of each received instance, once per C-STORE or import."""
    lines = (
        line for file in store.audit.directory.iterdir() for line in file.read_text().splitlines()
    )
    return [record["instance"] for record in map(json.loads, lines) if record["action"] == "store"]


def get_indexed_descriptors(node):
    """Return each case with its descriptors, whatever id it was given."""
    with node.store.read() as txn:
        indexes = node.indexes.open_for(*list_active_methods(node.store, txn))
        return {
            (entry.case, entry.content_digest): {
                name: descriptor.tobytes()
                for name, index in indexes.items()
                if (descriptor := find_descriptor(index, entry.id, txn)) is not None
            }
            for entry in INDEXED_CASES.values(txn)
        }
