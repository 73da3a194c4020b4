"""The search by words among 100,000 reports, each linked to a lesion of its own."""

import tempfile
import time
from functools import partial
from itertools import batched
from pathlib import Path

from benchmarks.measurement import Measurement, measure_median_seconds
from benchmarks.reports import read_rows
from dicomnode.reports.vocabulary import load_vocabulary
from dicomnode.reports.words import list_asserted_words
from dicomnode.search.word_filter import WordFilter
from dicomnode.search.words import DEFAULT_COUNT, find_cases
from dicomnode.storage.cases import add_to_total
from dicomnode.storage.migrations import open_store
from dicomnode.storage.report_words import LesionWords, set_words
from dicomnode.storage.store import Store
from tests.labels.catalogue_builder import CatalogueBuilder, Nodule
from tests.labels.hl7_messages import build_pathology, build_radiology, format_pid

REPORT_COUNT = 100_000
QUERIES = ("spiculated adenocarcinoma upper lobe", "lobe", "xyzoma")
FINDING = "A 12 mm spiculated nodule in the right upper lobe."
DIAGNOSIS = "Lung, right upper lobe, lobectomy: Adenocarcinoma."


def run_benchmark() -> list[Measurement]:
    with tempfile.TemporaryDirectory() as directory, open_store(Path(directory) / "data") as store:
        _fill_index(store)
        builder = CatalogueBuilder(store)
        for number in range(DEFAULT_COUNT + 1):  # the newest, and so the ones that are listed
            pid = format_pid(f"P{number}")
            builder.add_study(str(number), Nodule(), patient_id=f"P{number}")
            radiology = build_radiology(pid, f"A{number}", FINDING)
            builder.receive(radiology, build_pathology(pid, "20240201", DIAGNOSIS))

        def create_filter(words: str) -> None:
            with store.read() as txn:
                WordFilter(txn, words)

        search = partial(find_cases, store, count=DEFAULT_COUNT, actor="benchmark")
        rows = []
        for name, function in (("Find", search), ("Filter by", create_filter)):
            for words in QUERIES:
                start = time.process_time()
                seconds = measure_median_seconds(function, [words] * 9)
                note = f"{1000 * (time.process_time() - start) / 9:.0f} ms of CPU time"
                rows.append(Measurement(f'{name} "{words}"', seconds, target="100 ms", note=note))
        return rows


def _fill_index(store: Store) -> None:
    """Index the words of real reports, under lesions that are not stored."""
    texts = (row["text"] for row in read_rows("pathology.csv"))
    word_sets = [list_asserted_words(text, load_vocabulary()) for text in texts]
    for numbers in batched(range(REPORT_COUNT), 2000, strict=False):
        words_by_study = {}
        for number in numbers:
            list_words = partial(tuple, (set(), word_sets[number % len(word_sets)]))
            lesion = LesionWords((number,), "20000101", "", list_words)
            words_by_study[f"9.{number}"] = {number + 1: lesion}
        with store.write() as txn:
            add_to_total(txn, "id", len(numbers))
            set_words(txn, words_by_study)
