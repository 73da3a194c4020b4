"""The one similarity search behind C-FIND, rules, the console and the command line.

It resolves the query case, chooses the method, ranks the studies and derives the answer's UIDs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from math import inf
from typing import TYPE_CHECKING
from uuid import UUID

import msgspec

from dicomnode.indexing.worker_tasks import describe_box
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.labels.diagnoses import deidentify_label
from dicomnode.labels.outcomes import get_card_outcome
from dicomnode.models import Answer, Hit, Prior
from dicomnode.node import Node
from dicomnode.rendering.wording import format_closeness
from dicomnode.search import closeness, resolution
from dicomnode.search.prior_search import search_prior
from dicomnode.search.query import SimilarityQuery, build_hit_filter
from dicomnode.search.resolution import INDEXING_TIMEOUT_SECONDS, wait_until_indexed
from dicomnode.search.word_filter import WordFilter
from dicomnode.storage import search_indexes
from dicomnode.storage.answers import save_answer
from dicomnode.storage.case_codes import CODE_BY_STUDY
from dicomnode.storage.case_labels import get_label
from dicomnode.storage.cases import IndexedCase, get_indexed_case, list_study_lesions
from dicomnode.storage.catalogue import PATIENT_KEYWORDS, STUDIES, STUDY_KEYWORDS, Study
from dicomnode.storage.columns import IdMaskArray
from dicomnode.storage.generations import GENERATIONS, REINDEXING, Generation, get_tree_name
from dicomnode.storage.patients import get_identity, list_aliases, may_share_patient
from dicomnode.storage.search_indexes import MethodSpec
from dicomnode.storage.store import Store
from dicomnode.storage.study_results import DescribedCase
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import get_track
from dicomnode.tracks import timeline
from dicomnode.util.errors import NotReadyError
from retrieval import table
from retrieval.contract import DescriptorSpace
from retrieval.errors import InputError
from retrieval.metrics import Descriptor

if TYPE_CHECKING:
    from retrieval.index.base import DescriptorIndex


type _Neighbour = tuple[float, IndexedCase]  # with its distance

_K_GROWTH_FACTOR = 8


@dataclass(frozen=True)
class Ranking:
    """A query case and its neighbours, nearest first, with the index that compared them."""

    query_entry: IndexedCase
    descriptor: Descriptor
    method: str
    index: DescriptorIndex
    neighbours: list[_Neighbour]
    calibrated_space: DescriptorSpace | None  # None where closeness is unknown


def search_similar(
    node: Node,
    query: SimilarityQuery,
    *,
    actor: str,
    is_cancelled: Callable[[], bool] = lambda: False,
    timeout_seconds: float = INDEXING_TIMEOUT_SECONDS,
) -> Answer:
    """Return the studies most similar to `query`; store the answer and audit it under `actor`.

    Waits up to `timeout_seconds` for the query case to be indexed. Raises InputError if the query
    cannot be answered. The answer's objects can be retrieved once it returns.
    """
    wait_until_indexed(node.store, query.uid, timeout_seconds, is_cancelled)
    described_box = describe_query_box(node, query)
    prior = search_prior(node, query, described_box)
    with node.store.read() as txn:
        ranking = rank_studies(node, txn, query, described_box=described_box)
        answer = build_answer(node.store, txn, ranking, prior=prior)
    answer = save_answer(node.store, answer)
    hit_study_uids = [hit.case.study_uid for hit in answer.hits]
    node.store.audit.record(actor, "similar", study=answer.query.study_uid, hits=hit_study_uids)
    return answer


def rank_studies(
    node: Node,
    txn: Txn,
    query: SimilarityQuery,
    query_entry: IndexedCase | None = None,
    described_box: DescribedCase | None = None,
    min_closeness: float = 0.0,
) -> Ranking:
    """Search the snapshot `txn`. `query_entry`, if given, is used instead of resolving the UID.

    `query.box` is described here, unless the caller did so earlier and passes `described_box`.
    A `min_closeness` above 0 drops the hits below it, and those of another size or density class.
    """
    generation = GENERATIONS.require(txn, "current")
    if described_box := described_box or describe_query_box(node, query):
        query_entry = described_box.indexed_case
    query_entry = query_entry or _resolve_query_case(txn, query)
    case, indexed = query_entry.case, generation.indexes
    kind = "lesion" if case.kind == "lesion" else "petct"
    method = query.method.lower() or table.choose_default_method(kind, case.site, indexed)
    indexes = node.indexes.open_for(_get_method_spec(node.store, txn, generation, method))
    index_name = indexed[method][case.kind == "slice"]
    index = indexes[index_name]
    if described_box:
        descriptor = described_box.descriptors.get(index_name)
        if descriptor is None or not STUDIES.has(txn, case.study_uid):
            raise NotReadyError("the index or the study changed during the search; ask again")
    else:
        descriptor = node.indexes.find_case_descriptor(txn, index_name, query_entry)
    if descriptor is None:
        raise InputError(f"the case is not described by {method.upper()}: see the node's status")
    exclusions = node.store.exclusions.load()
    passes_filters = build_hit_filter(txn, exclusions, query, query_entry, method)
    word_filter = WordFilter(txn, query.words) if query.words.strip() else None

    def is_admitted(entry: IndexedCase) -> bool:
        is_compatible = not min_closeness or closeness.are_visually_compatible(case, entry.case)
        has_words = word_filter is None or word_filter.is_admitted(entry)
        return is_compatible and has_words and passes_filters(entry)

    @cache
    def build_mask() -> IdMaskArray:
        from dicomnode.search.prefilter import Prefilter  # slow to import

        word_mask = word_filter.build_mask(query_entry) if word_filter else None
        return Prefilter(txn, query, query_entry).build_mask(method, word_mask, min_closeness > 0)

    space = closeness.find_calibrated_space(txn, exclusions, index, query_entry)
    max_distance = space.get_max_distance(min_closeness) if space else inf
    trees, neighbours = [index], []
    if query.unconfirmed and kind == "lesion":
        trees.append(node.indexes.open_active(txn)[get_tree_name(index_name, is_confirmed=False)])
    for tree in trees:
        neighbours += find_nearest_studies(
            txn, tree, descriptor, is_admitted, query.count, build_mask, max_distance
        )
    neighbours = _select_distinct(txn, neighbours, query.count)
    return Ranking(query_entry, descriptor, method, index, neighbours, space)


def _resolve_query_case(txn: Txn, query: SimilarityQuery) -> IndexedCase:
    kind = table.get_method_entry(query.method).kind if query.method else None
    if query.case_id is None:
        return resolution.resolve_case(txn, query.uid, kind)
    entry = resolution.get_case_by_id(txn, query.case_id)
    if entry.case.study_uid != query.uid:
        raise InputError(f"case {query.case_id} is not in study {query.uid}")
    if kind and (kind == "lesion") != (entry.case.kind == "lesion"):
        raise InputError(f"{query.method.upper()} does not apply to case {query.case_id}")
    return entry


def describe_query_box(node: Node, query: SimilarityQuery) -> DescribedCase | None:
    """Describe `query.box`, if any. Call it outside transactions: it may wait for a PACS."""
    if not query.box:
        return None
    if query.method and table.get_method_entry(query.method).kind == "petct":
        raise InputError("that method compares PET-CTs, and takes no box")
    with node.store.read() as txn:
        generation = GENERATIONS.require(txn, "current")
        stack = resolution.resolve_ct_stack(txn, query.uid, query.box, query.phase)
        names = {query.method.lower()}
        if not query.method:  # the default depends on the site, which only the voxels tell
            defaults = table.list_methods("lesion", "default")
            sites = (table.import_method_class(name).site for name in defaults)
            names = {table.choose_default_method("lesion", s, generation.indexes) for s in sites}
        specs = tuple(_get_method_spec(node.store, txn, generation, name) for name in names)
        if not query.points_mm and (
            entry := resolution.find_lesion_with_box(txn, stack, query.box)
        ):
            index_names = (generation.indexes[name][0] for name in names)
            found = {n: node.indexes.find_case_descriptor(txn, n, entry) for n in index_names}
            return DescribedCase(entry, {n: d for n, d in found.items() if d is not None})
        reader = InstanceReader.from_stacks(node.store, txn, stack)
    return node.foreground_workers.call(
        describe_box, stack, reader, query.box, specs, query.points_mm
    )


def _get_method_spec(store: Store, txn: Txn, generation: Generation, name: str) -> MethodSpec:
    if name in generation.indexes and search_indexes.is_method_usable(store, generation, name):
        return search_indexes.create_method_spec(store, generation.models, name)
    next_generation = GENERATIONS.get(txn, "next")
    if next_generation and name in next_generation.indexes:
        remaining_count = REINDEXING.count(txn)
        raise NotReadyError(f"{name.upper()} is being indexed; {remaining_count} studies are left")
    raise InputError(f"{name.upper()} is off: add it to [index] methods, and restart")


def find_nearest_studies(
    txn: Txn,
    index: DescriptorIndex,
    descriptor: Descriptor,
    is_admitted: Callable[[IndexedCase], bool],
    count: int,
    build_mask: Callable[[], IdMaskArray],
    max_distance: float = inf,
) -> list[_Neighbour]:
    """Return the distance and nearest admitted case of each of the `count` nearest studies.

    `build_mask` must include every admitted case.
    Ties are ordered by UID and position, not by id, so arrival order has no effect.
    """
    neighbours: list[_Neighbour] = []
    seen_keys: set[object] = set()
    hit_count = 0
    for distance, case_id in _iterate_neighbours(txn, index, descriptor, count, build_mask):
        if distance > max_distance or (hit_count >= count and distance > neighbours[-1][0]):
            break
        if is_admitted(entry := get_indexed_case(txn, case_id)):
            neighbours.append((distance, entry))
            hit_count += _claim_hit(txn, entry, seen_keys)
    return _select_distinct(txn, neighbours, count)


def _select_distinct(txn: Txn, neighbours: list[_Neighbour], count: int) -> list[_Neighbour]:
    seen_keys: set[object] = set()
    ordered = sorted(neighbours, key=_get_sort_key)
    return [item for item in ordered if _claim_hit(txn, item[1], seen_keys)][:count]


def _claim_hit(txn: Txn, entry: IndexedCase, seen_keys: set[object]) -> bool:
    """Add the case's study and track to `seen_keys`, unless either has a nearer hit already."""
    keys = entry.case.study_uid, get_track(txn, entry)
    if is_new := seen_keys.isdisjoint(keys):
        seen_keys.update(keys)
    return is_new


def _iterate_neighbours(
    txn: Txn,
    index: DescriptorIndex,
    descriptor: Descriptor,
    count: int,
    build_mask: Callable[[], IdMaskArray],
) -> Iterator[tuple[float, int]]:
    """Yield distances and ids in ascending order, first enough for `count` studies, then more.

    The first round has no mask, since most queries are answered by it.
    """
    from retrieval.index.id_filter import IdMask  # slow to import

    k, allowed, last = 2 * count + 12, None, (-1.0, -1)
    while True:
        ids, distances = index.nearest(descriptor, k, allowed, txn)
        for neighbour in zip(distances.tolist(), ids.tolist(), strict=True):
            if neighbour > last:
                last = neighbour
                yield neighbour
        if len(ids) < k:
            return
        if allowed is None:
            allowed = IdMask(build_mask())
        else:
            k *= _K_GROWTH_FACTOR


def _get_sort_key(neighbour: _Neighbour) -> tuple[object, ...]:
    distance, entry = neighbour
    return distance, entry.case.study_uid, entry.case.series_uid, entry.case.centre


def build_answer(
    store: Store, txn: Txn, ranking: Ranking, replaces: str = "", prior: Prior | None = None
) -> Answer:
    """Return the answer for `ranking`, with UIDs that hash everything that its objects show.

    `replaces` is the SOP Instance UID of the answer KOS that it supersedes, if any. `prior` is
    from `search_prior`; a stored lesion takes that of its track.
    """
    query_entry, method, space = ranking.query_entry, ranking.method, ranking.index.space
    query_study = STUDIES.require(txn, query_entry.case.study_uid)
    lesions, subject = list_study_lesions(txn, query_study.uid), ""
    lesion_ids = [lesion.id for lesion in lesions if lesion.seed is None]  # of DICOM marks
    if query_entry.id in lesion_ids and len(lesion_ids) > 1:
        subject = f"Lesion {lesion_ids.index(query_entry.id) + 1} of {len(lesion_ids)}"
    aliases = list_aliases(txn, get_identity(query_study))
    if not (prior and timeline.is_still_prior(txn, query_entry.case, prior.case)):
        prior = timeline.find_prior(txn, query_entry)
    exclusions = store.exclusions.load()
    calibrated, hits, hit_values = ranking.calibrated_space, [], []
    for rank, (distance, entry) in enumerate(ranking.neighbours, 1):
        study, label = STUDIES.require(txn, entry.case.study_uid), get_label(txn, entry)
        fraction = calibrated.closeness(distance) if calibrated else None
        hit = Hit(
            rank=rank,
            distance=distance,
            closeness=fraction,
            case=entry.case,
            case_code=CODE_BY_STUDY.require(txn, study.uid),
            same_patient=may_share_patient(aliases, study),
            label=label,
            card_label=label and deidentify_label(txn, label, entry, study),
            kos_series_uid="",
            kos_uid="",
            card_uid="",
            outcome=get_card_outcome(txn, entry, study),
            is_close=closeness.judge_closeness(query_entry.case, entry.case, fraction),
            later_scans=timeline.list_later_scans(txn, exclusions, entry),
        )
        hits.append(hit)
        texts = hit.label, hit.card_label, hit.outcome, format_closeness(hit)
        hit_values.append(
            [*_list_hashed_values(entry, study), *texts, fraction is None, hit.later_scans]
        )
    query_values = _list_hashed_values(query_entry, query_study)
    query_values += [method, space.version, subject, replaces, prior]
    seed = store.sign(msgspec.msgpack.encode((query_values, hit_values)))

    def derive_uid(purpose: str) -> str:
        return f"2.25.{UUID(bytes=store.sign(seed + purpose.encode())[:16], version=4).int}"

    hits = [
        replace(
            hit,
            kos_series_uid=derive_uid(f"hit series {hit.rank}"),
            kos_uid=derive_uid(f"hit {hit.rank}"),
            card_uid=derive_uid(f"card {hit.rank}"),
        )
        for hit in hits
    ]
    now = datetime.now().replace(microsecond=0)
    uids = derive_uid("answer series"), derive_uid("answer"), derive_uid("card series")
    return Answer(
        query_entry.case,
        method,
        tuple(hits),
        *uids,
        now,
        subject,
        replaces,
        has_summary=True,
        prior=prior,
    )


def _list_hashed_values(entry: IndexedCase, study: Study) -> list[object]:
    header = [study.attributes.get(keyword, "") for keyword in PATIENT_KEYWORDS + STUDY_KEYWORDS]
    return [entry.case, entry.content_digest, header]
