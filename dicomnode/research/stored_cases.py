"""A node's own cases, with labels and readers' feedback on hits as their ground truth."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from dicomnode import models
from dicomnode.imaging.layout import find_images_in_box
from dicomnode.imaging.volume import load_volume
from dicomnode.indexing.cropping import CROP_MARGIN_MM, MIN_CROP_MARGIN_MM
from dicomnode.jobs.instance_reader import InstanceEvictedError
from dicomnode.models import Label
from dicomnode.research.collection import CaseCollection, compute_crop_margin_mm
from dicomnode.research.patients import assign_patient_groups
from dicomnode.research.scans import CropSpool
from dicomnode.search.answer_objects import RenderInput
from dicomnode.storage import cases
from dicomnode.storage.case_labels import get_label
from dicomnode.storage.cases import STUDY_CASE_IDS, IndexedCase, StudyCaseIds
from dicomnode.storage.catalogue import STUDIES, list_instances
from dicomnode.storage.eviction import restore_evicted_instances
from dicomnode.storage.screening import may_be_hit
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import FEEDBACK, CaseLocator, StoredFeedback, find_lesion_at
from retrieval.errors import InputError, ReportableError
from retrieval.evaluation.ground_truth import FOLD_COUNT, GroundTruth
from retrieval.geometry import Volume
from retrieval.index.batches import map_in_batches
from retrieval.learning.cases import LazyCase
from retrieval.progress import ProgressCallback, track_items

_PAIRS_PER_LABELLED_CASE = 50  # used when labels must be converted to pairs

type PairScores = dict[tuple[int, int], float]


def load_stored_cases(store: Store, kind: str | None, progress: ProgressCallback) -> CaseCollection:
    """Return the lesions or PET-CTs that have a label or feedback.

    `kind` None selects the more numerous kind. A study that may not be a hit is omitted, with its
    labels and all feedback that names it. Raises `InputError` if too few patients remain.
    """
    judged = {k: _read_judged_cases(store, k) for k in ([kind] if kind else ["lesion", "petct"])}
    kind = max(judged, key=lambda k: len(judged[k][0]))
    indexed_cases, labels, feedback = judged[kind]
    patients = assign_patient_groups(store, [entry.case.study_uid for entry in indexed_cases])
    if len(set(patients)) < FOLD_COUNT:
        raise InputError(
            f"too few patients: the node has labels or feedback for {len(set(patients))}, and "
            f"{FOLD_COUNT} are needed; add labels with `dicomnode label`, or give a manifest"
        )
    pairs = _sample_label_pairs(labels) | feedback if feedback else {}
    truth = GroundTruth(np.array(patients), np.array(labels) if any(labels) else None, pairs=pairs)
    spool, loaded, notes = CropSpool(), {}, []
    for index, entry in enumerate(track_items(indexed_cases, "reading scans", progress)):
        try:
            loaded[index] = _load_case(store, entry, spool)
        except ReportableError as error:
            notes.append(f"Left out a case of study {entry.case.study_uid}: {error}")
    truth = truth.subset(list(loaded))
    truth.check_informative()
    return CaseCollection(kind, list(loaded.values()), truth, tuple(notes))


def _read_judged_cases(store: Store, kind: str) -> tuple[list[IndexedCase], list[str], PairScores]:
    """Return the cases that have a label or feedback, their labels, and that feedback."""
    exclusions = store.exclusions.load()

    def is_eligible(txn: Txn, study_uid: str) -> bool:
        study = STUDIES.get(txn, study_uid)
        return study is not None and may_be_hit(txn, exclusions, study)

    def select_eligible(txn: Txn, rows: Sequence[StoredFeedback]) -> list[StoredFeedback]:
        return [f for f in rows if all(is_eligible(txn, c.study_uid) for c in (f.query, f.hit))]

    rows = list(chain.from_iterable(FEEDBACK.map_values(store.read, select_eligible)))
    # A lesion that was marked in the console is stored nowhere but in the feedback on its hits.
    drawn_ids = {locator: -n for n, locator in enumerate(dict.fromkeys(f.query for f in rows), 1)}

    def find_query(txn: Txn, locator: CaseLocator) -> tuple[CaseLocator, IndexedCase | None]:
        indexed = _find_indexed_case(txn, locator, kind)
        return locator, indexed or _build_drawn_case(txn, locator, kind, drawn_ids[locator])

    queries = dict(map_in_batches(store.read, drawn_ids, find_query))
    hits = map_in_batches(store.read, rows, lambda txn, f: _find_indexed_case(txn, f.hit, kind))
    ratings: defaultdict[tuple[int, int], list[StoredFeedback]] = defaultdict(list)
    for rating, hit in zip(rows, hits, strict=True):
        if hit and (query := queries[rating.query]):
            ratings[_sort_pair(query.id, hit.id)].append(rating)
    feedback = {pair: _compute_mean_score(pair_ratings) for pair, pair_ratings in ratings.items()}
    rated_ids = set(chain.from_iterable(feedback))
    labelled: dict[int, tuple[IndexedCase, Label | None]] = {
        entry.id: (entry, None) for entry in queries.values() if entry and entry.id in rated_ids
    }

    def read_labels(txn: Txn, description: StudyCaseIds) -> list[tuple[IndexedCase, Label | None]]:
        ids = description.lesions if kind == "lesion" else description.petct[:1]
        entries = (cases.get_indexed_case(txn, case_id) for case_id in ids)
        return [(e, get_label(txn, e)) for e in entries if is_eligible(txn, e.case.study_uid)]

    for study_cases in STUDY_CASE_IDS.map_values(store.read, read_labels):
        for entry, label in study_cases:
            # A study's diagnosis need not be true of each of its several lesions.
            is_usable = label and (label.scope == "lesion" or len(study_cases) == 1)
            if is_usable or entry.id in rated_ids:
                labelled[entry.id] = entry, label if is_usable else None
    # "Nodule", as a reader's finding, is not another class than "adenocarcinoma".
    has_diagnoses = any(label and label.source == "diagnosis" for _, label in labelled.values())
    source = "diagnosis" if has_diagnoses else "finding"
    texts = {
        case_id: label.text.casefold() if label and label.source == source else ""
        for case_id, (_, label) in labelled.items()
    }
    ids = [case_id for case_id in texts if texts[case_id] or case_id in rated_ids]
    index_by_id = {case_id: index for index, case_id in enumerate(ids)}
    pairs = {
        _sort_pair(index_by_id[a], index_by_id[b]): score
        for (a, b), score in feedback.items()
        if a in index_by_id and b in index_by_id  # unless removed since the feedback was read
    }
    return [labelled[case_id][0] for case_id in ids], [texts[case_id] for case_id in ids], pairs


def _compute_mean_score(ratings: Sequence[StoredFeedback]) -> float:
    """Return 0 to 100. Ratings of PET-CT slices count only if the whole scans have none."""
    of_whole_cases = [rating for rating in ratings if not rating.query_slice_uid]
    return 100 * fmean(rating.alike for rating in of_whole_cases or ratings)


def _find_indexed_case(txn: Txn, locator: CaseLocator, kind: str) -> IndexedCase | None:
    if kind == "lesion":
        return find_lesion_at(txn, locator)
    ids = cases.get_study_case_ids(txn, locator.study_uid).petct
    return cases.get_indexed_case(txn, ids[0]) if ids and locator.box is None else None


def _build_drawn_case(txn: Txn, locator: CaseLocator, kind: str, id: int) -> IndexedCase | None:
    """Return a drawn box as a lesion, or None if its series has several phases."""
    if kind != "lesion" or locator.box is None:
        return None
    stacks = cases.list_series_stacks(txn, locator.series_uid)
    if len(stacks) != 1:
        return None
    [stack] = stacks
    images, box = find_images_in_box(stack, locator.box), locator.box
    location = stack.study_uid, stack.series_uid, stack.phase, box.centre
    return IndexedCase(models.LesionCase(*location, images, box), "", id=id)


def _sample_label_pairs(labels: Sequence[str]) -> PairScores:
    labelled = [index for index, label in enumerate(labels) if label]
    rng, count = np.random.default_rng(0), min(_PAIRS_PER_LABELLED_CASE, len(labelled))
    return {
        _sort_pair(a, b): 100.0 * (labels[a] == labels[b])
        for a in labelled
        for b in rng.choice(labelled, count, replace=False).tolist()
        if a != b
    }


def _sort_pair(a: int, b: int) -> tuple[int, int]:
    return min(a, b), max(a, b)


def _load_case(store: Store, entry: IndexedCase, spool: CropSpool) -> LazyCase[Any]:
    name = f"study {entry.case.study_uid}"
    box = entry.case.outline_box if entry.case.kind == "lesion" else None
    if box is None:  # a PET-CT is read whole
        with store.read() as txn:
            instances = [i for uid in entry.case.series_uids for i in list_instances(txn, uid)]
        restore_evicted_instances(store, instances)
    with store.read() as txn:
        if not STUDIES.has(txn, entry.case.study_uid):
            raise InputError("the study was removed while the cases were being read")
        scans = RenderInput.from_case(store, txn, entry.case, whole_ct=True)
    if box is None:
        return LazyCase(partial(_load_petct, scans), name)
    # A released series has only one of the smaller margins.
    for margin_mm in (compute_crop_margin_mm(box), CROP_MARGIN_MM, MIN_CROP_MARGIN_MM):
        with suppress(InstanceEvictedError):
            crop = load_volume(scans.ct, scans.reader.read_image, box, margin_mm)
            return LazyCase(spool.add_crop(crop, box), name)
    raise InputError("its images were evicted, and its crop is missing: run `dicomnode check`")


def _load_petct(scans: RenderInput) -> tuple[Volume, Volume]:
    ct, suv = (load_volume(s, scans.reader.read_image) for s in (scans.ct, scans.pet) if s)
    return ct, suv
