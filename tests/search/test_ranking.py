"""Ranking with a mask equals a plain sort of everything that passes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import retrieval
from dicomnode.models import PetCtCase
from dicomnode.search.engine import find_nearest_studies
from dicomnode.storage.cases import INDEXED_CASES, IndexedCase
from dicomnode.storage.migrations import open_store
from dicomnode.storage.tables import SecondaryIndex
from retrieval.index import open_index

SIZE = retrieval.method("size")
VECTORS = np.random.default_rng(0).integers(1, 7, (600, 3)).astype(np.float32)  # many ties
STUDIES = [f"1.{n % 250}" for n in range(len(VECTORS))]


@pytest.fixture(scope="module")
def filled_index(tmp_path_factory):
    with open_store(tmp_path_factory.mktemp("ranking")) as store:
        index = open_index(store.env, store.trees, "size", SIZE.space)
        with store.write() as txn:
            for n, study in enumerate(STUDIES):
                case = PetCtCase(study, "", 0, (n, 0, 0), ())
                INDEXED_CASES.put(txn, str(n), IndexedCase(case, "", id=n))
            index.extend(range(len(VECTORS)), VECTORS, txn)
        yield store, index


@given(st.integers(0, 599), st.integers(1, 40), st.integers(1, 300), st.integers(0, 400))
def test_a_mask_changes_no_answer(filled_index, query_id, count, step, surplus):
    store, index = filled_index
    admitted_ids = range(step - 1, len(VECTORS), step)
    distances = SIZE.distances(VECTORS[query_id], VECTORS)
    best = {}
    for n in sorted(admitted_ids, key=lambda n: (distances[n], STUDIES[n], n)):
        best.setdefault(STUDIES[n], n)
    mask = np.isin(np.arange(10_000), [*admitted_ids, *range(surplus), 9999])
    with store.read() as txn:
        neighbours = find_nearest_studies(
            txn, index, VECTORS[query_id], lambda e: e.id in admitted_ids, count, lambda: mask
        )
    assert [entry.id for _, entry in neighbours] == list(best.values())[:count]


def test_a_secondary_index_is_filtered_by_a_key_predicate(filled_index):
    store, _ = filled_index
    index = SecondaryIndex("words", rebuild="clear", erase="keep")
    with store.write() as txn:
        for number, key in enumerate(["cyst", "cyst", "cystic", "mass", "", "é" * 300]):
            index.add(txn, key, str(number))
        assert list(index.iterate_matching(txn, lambda key: key.startswith("cyst"))) == [
            "0",
            "1",
            "2",
            "5",
        ]
