"""The word index, against a brute-force search."""

import random
from itertools import permutations

from dicomnode.storage import report_words
from dicomnode.storage.cases import add_to_total
from dicomnode.storage.migrations import open_store
from dicomnode.storage.report_words import LesionWords, iterate_case_ids, set_words

WORDS = [f"word{number}" for number in range(12)]
TABLES = (
    report_words.WORD_BITMAPS,
    report_words.WORD_SORT_KEYS,
    report_words.WORD_LESIONS,
    report_words.WORD_STUDIES_BY_REPORT,
)


def describe_lesion(own, context=(), report_id=0, date="20240101"):
    return LesionWords((report_id,), date, repr((own, context)), lambda: (set(own), set(context)))


def test_search_equals_brute_force_after_any_changes_and_removal_leaves_no_row(tmp_path):
    generator, words_by_case = random.Random(0), {}
    with open_store(tmp_path) as store, store.write() as txn:
        add_to_total(txn, "id", 8000)
        for _ in range(600):
            study = generator.randrange(200)
            case_ids = range(40 * study, 40 * study + 3)
            words_by_case = {i: w for i, w in words_by_case.items() if i not in case_ids}
            kept = {i: generator.sample(WORDS, 4) for i in case_ids if generator.random() < 0.6}
            lesions = {i: describe_lesion(w[:2], w[2:], study) for i, w in kept.items()}
            set_words(txn, {str(study): lesions})
            words_by_case |= kept
        assert max(words_by_case) > 3 * report_words.SEGMENT_SIZE
        for query in [{"absent"}, *(set(generator.sample(WORDS, n % 3 + 1)) for n in range(30))]:
            expected = [i for i, words in words_by_case.items() if query <= set(words)]
            assert sorted(iterate_case_ids(txn, query)) == sorted(expected)
        for study in range(100):
            report_words.remove_study_words(txn, str(study))
            report_words.remove_report_words(txn, study + 100)
        assert not any(any(table.iterate_records(txn)) for table in TABLES)
        assert not list(iterate_case_ids(txn, WORDS[:1]))


def test_matches_in_a_lesions_own_sentences_come_first_and_then_the_newest(tmp_path):
    with open_store(tmp_path) as store, store.write() as txn:
        add_to_total(txn, "id", 8000)
        set_words(txn, {"1": {1: describe_lesion(["a"], date="20200101")}})
        set_words(txn, {"2": {2: describe_lesion(["b"], ["a"], date="20250101")}})
        set_words(txn, {"3": {3: describe_lesion(["a"], date="20220101")}})
        set_words(txn, {"4": {4: describe_lesion(["a"], date="")}})
        assert list(iterate_case_ids(txn, {"a"})) == [3, 1, 4, 2]


def test_the_order_of_a_studys_lesions_does_not_depend_on_their_ids(tmp_path):
    orders = set()
    with open_store(tmp_path) as store, store.write() as txn:
        add_to_total(txn, "id", 3)
        for digests in permutations("xyz"):
            lesions = [describe_lesion(["a"])._replace(content_digest=d) for d in digests]
            set_words(txn, {"1": dict(enumerate(lesions))})
            orders.add("".join(digests[case_id] for case_id in iterate_case_ids(txn, {"a"})))
            report_words.remove_study_words(txn, "1")
    assert list(map(len, orders)) == [3]


def test_the_order_holds_across_pages_of_matches(tmp_path):
    dates = {i: str(20000000 + i * 7919 % 3001) for i in range(3000)}
    with open_store(tmp_path) as store, store.write() as txn:
        add_to_total(txn, "id", len(dates))
        set_words(txn, {"1": {i: describe_lesion(["a"], date=d) for i, d in dates.items()}})
        assert list(iterate_case_ids(txn, {"a"})) == sorted(dates, key=dates.get, reverse=True)
