"""Finds the prior of a mark that is drawn and not stored, and so has no track."""

from dicomnode.indexing.worker_tasks import match_drawn_lesion
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.models import LesionCase, Prior
from dicomnode.node import Node
from dicomnode.search.query import SimilarityQuery
from dicomnode.storage.cases import get_stack
from dicomnode.storage.catalogue import STUDIES, get_study_date
from dicomnode.storage.study_results import DescribedCase
from dicomnode.tracks import timeline
from dicomnode.tracks.planning import list_earlier_scans, list_target_stacks


def search_prior(node: Node, query: SimilarityQuery, drawn: DescribedCase | None) -> Prior | None:
    """Return the drawn lesion in the latest earlier scan that surely shows it, if `query` asks.

    A mark on a tracked lesion takes the prior of that track. No match overrules a user's split.
    Call it outside transactions: it may wait for a PACS.
    """
    if not (
        query.searches_prior and drawn and isinstance(case := drawn.indexed_case.case, LesionCase)
    ):
        return None
    with node.store.read() as txn:
        if entry := timeline.find_tracked_lesion(txn, case):
            return timeline.find_prior(txn, entry, measured=case)
        scans = list_earlier_scans(txn, case.study_uid)
        if not scans or not (query_date := get_study_date(STUDIES.require(txn, case.study_uid))):
            return None
    for study_uid, study_date in scans:
        with node.store.read() as txn:
            source = get_stack(txn, case.series_uid, case.phase)
            targets = list_target_stacks(txn, study_uid)
            reader = InstanceReader.from_stacks(node.store, txn, source, *targets)
        match = node.foreground_workers.call(match_drawn_lesion, case, source, targets, reader)
        with node.store.read() as txn:
            if match and timeline.is_still_prior(txn, case, match):
                change = timeline.compare_lesions(match, case, (query_date - study_date).days)
                return Prior(match, study_date, query_date, change, is_automatic=True)
    return None
