"""Explains a hit: its facts beside those of the query, and the parts of its distance."""

from dataclasses import dataclass, replace

from dicomnode.models import Answer, Case, Hit
from dicomnode.node import Node
from dicomnode.rendering.wording import ComparisonRow, list_comparison_rows
from dicomnode.search.engine import describe_query_box, rank_studies
from dicomnode.search.query import SimilarityQuery
from dicomnode.storage import cases
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import NotFoundError
from retrieval.geometry import Point
from retrieval.table import import_method_class

_STALE_MESSAGE = "the index has changed since that answer was given: ask again"


@dataclass(frozen=True)
class DistancePart:
    """One part of the descriptor. The parts' distances add up to the hit's."""

    name: str
    distance: float
    share: float


@dataclass(frozen=True)
class PartitionLine:
    """A border between the blocks that a method counts in, in patient mm."""

    level: int
    start: Point
    end: Point


@dataclass(frozen=True)
class Explanation:
    comparison: list[ComparisonRow]
    parts: list[DistancePart]
    query_lines: list[PartitionLine]
    hit_lines: list[PartitionLine]


def explain_hit(node: Node, answer: Answer, hit: Hit) -> Explanation:
    """Compare `hit` with the query. Raises if the index has changed since `answer`."""
    case = answer.query
    with node.store.read() as txn:
        query_entry, hit_entry = _find_indexed_case(txn, case), _find_indexed_case(txn, hit.case)
        if hit_entry is None or not (query_entry or case.box):
            raise NotFoundError(_STALE_MESSAGE)
    drawn_box = None if query_entry else case.box  # not stored, so it is described again
    query = SimilarityQuery(case.series_uid, drawn_box, answer.method, count=1, phase=case.phase)
    if drawn_box and case.kind == "lesion":
        query = replace(query, points_mm=case.mark_points_mm)
    described_box = describe_query_box(node, query)
    with node.store.read() as txn:
        ranking = rank_studies(node, txn, query, query_entry, described_box)
        index_names = GENERATIONS.require(txn, "current").indexes[ranking.method]
        index_name = index_names[case.kind == "slice"]
        hit_descriptor = node.indexes.find_case_descriptor(txn, index_name, hit_entry)
    if hit_descriptor is None:
        raise NotFoundError(_STALE_MESSAGE)
    distances = ranking.index.space.split_distance(ranking.descriptor, hit_descriptor)
    total = sum(distances.values())
    if abs(total - hit.distance) > 1e-3 * (1 + hit.distance):
        raise NotFoundError(_STALE_MESSAGE)
    parts = [
        DistancePart(name, distance, distance / total if total else 0.0)
        for name, distance in distances.items()
    ]
    query_lines = _list_partition_lines(answer.method, ranking.query_entry)
    hit_lines = _list_partition_lines(answer.method, hit_entry)
    return Explanation(list_comparison_rows(case, hit.case), parts, query_lines, hit_lines)


def _find_indexed_case(txn: Txn, case: Case) -> IndexedCase | None:
    description = cases.get_study_case_ids(txn, case.study_uid)
    ids = description.lesions + description.detections if case.box else description.petct
    entries = (cases.get_indexed_case(txn, case_id) for case_id in ids)
    return next((entry for entry in entries if entry.case == case), None)


def _list_partition_lines(method: str, entry: IndexedCase) -> list[PartitionLine]:
    if not entry.thorax_half:
        return []
    lines = import_method_class(method).list_partition_lines(entry.thorax_half, entry.case.centre)
    return [PartitionLine(*line) for line in lines]
