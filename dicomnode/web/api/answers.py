"""Routes of a stored answer: its images, explanations, feedback and delivery to a PACS."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field

from dicomnode.models import Answer, Case, Hit
from dicomnode.routing import listing
from dicomnode.search.answer_objects import RenderInput, render_contact_sheet, render_summary_png
from dicomnode.search.explanation import Explanation, explain_hit
from dicomnode.settings.sections import MAX_CARDS
from dicomnode.storage import outbox
from dicomnode.storage.answers import ANSWERS, describe_disclosure
from dicomnode.storage.outbox import OUTBOX, Delivery
from dicomnode.storage.patients import get_identity_revision
from dicomnode.storage.screening import check_hits_eligible
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import set_user_feedback
from dicomnode.util.errors import NotFoundError
from dicomnode.web.api import pixels, study_schemas
from dicomnode.web.api.schemas import RequestModel, TextParameter, describe_binary_response
from dicomnode.web.context import ReaderContext, RequestContext
from retrieval.errors import InputError

_ANSWER = "/answers/{answer_kos}"
_HIT = _ANSWER + "/hits/{rank}"

MAX_SHEET_CARDS = 50  # in one image
PNG_RESPONSES = describe_binary_response("image/png")

SizePx = Annotated[int, Query(ge=32, le=1024, description="Pixels a side")]

router = APIRouter(tags=["answers"])


class FeedbackBody(RequestModel):
    alike: bool | None


class SendRequest(RequestModel):
    peer: TextParameter = Field(description="One of `/api/destinations`")
    again: bool = Field(False, description="Send it even if the peer has already received it")


@dataclass(frozen=True)
class SendReceipt(listing.DeliveryRow):
    is_repeat: bool  # this is an earlier delivery of the same hits, and nothing was queued


@router.get(
    _ANSWER + "/picture", name="query_picture", response_class=Response, responses=PNG_RESPONSES
)
def render_query_image(answer_kos: str, context: ReaderContext, size: SizePx = 256) -> Response:
    """Render the query case, outlined."""
    return build_image_response(context, size, require_answer(context.store, answer_kos).query)


@router.get(_HIT + "/picture", name="hit_picture", response_class=Response, responses=PNG_RESPONSES)
def render_hit_image(
    answer_kos: str, rank: int, context: ReaderContext, size: SizePx = 256
) -> Response:
    """Render a hit, outlined, in the query's window and, if it fits, at its scale."""
    answer = require_answer(context.store, answer_kos)
    return build_image_response(context, size, get_hit(answer, rank).case, answer.query)


@router.get(_ANSWER + "/cards.png", name="cards", response_class=Response, responses=PNG_RESPONSES)
def render_card_sheet(answer_kos: str, context: ReaderContext) -> Response:
    """Render all the answer's cards as one image."""
    answer = require_answer(context.store, answer_kos)
    if not 1 <= len(answer.hits) <= MAX_SHEET_CARDS:
        raise InputError(f"a sheet takes 1 to {MAX_SHEET_CARDS} cards, not {len(answer.hits)}")
    context.audit_action("cards", **describe_disclosure(answer))
    return Response(render_contact_sheet(context.node, answer), media_type="image/png")


@router.get(_ANSWER + "/summary.png", response_class=Response, responses=PNG_RESPONSES)
def render_summary_image(answer_kos: str, context: ReaderContext) -> Response:
    """Render the answer's summary image."""
    answer = require_answer(context.store, answer_kos)
    context.audit_action("cards", **describe_disclosure(answer))
    return Response(render_summary_png(context.node, answer), media_type="image/png")


@router.get(_HIT + "/why", name="why")
def get_hit_explanation(answer_kos: str, rank: int, context: ReaderContext) -> Explanation:
    """Return each component's share of the distance, and for HSM each slice's partition lines."""
    answer = require_answer(context.store, answer_kos)
    return explain_hit(context.node, answer, get_hit(answer, rank))


@router.get(_HIT + "/study")
def get_hit_study(answer_kos: str, rank: int, context: ReaderContext) -> study_schemas.StudyDetail:
    """Return a hit's stacks and lesions, and nothing that identifies its patient."""
    study_uid = get_hit(require_answer(context.store, answer_kos), rank).case.study_uid
    with context.store.read() as txn:
        study = study_schemas.require_study(txn, study_uid)
        detail = study_schemas.create_study_detail(txn, study)
    context.audit_view(study_uid)
    return study_schemas.deidentify_study(detail, study)


@router.put(_HIT + "/feedback", name="give_feedback")
def put_feedback(
    answer_kos: str, rank: int, feedback: FeedbackBody, context: ReaderContext
) -> FeedbackBody:
    """Record whether the caller finds a hit alike, for `dicomnode train`. Null withdraws that."""
    answer = require_answer(context.store, answer_kos)
    query, hit = answer.query, get_hit(answer, rank).case
    with context.store.write() as txn:
        set_user_feedback(txn, context.user, query, hit, feedback.alike)
    context.audit_action("feedback", study=query.study_uid, hit=hit.study_uid, alike=feedback.alike)
    return feedback


@router.get("/destinations", name="destinations")
def list_destinations(context: ReaderContext) -> list[str]:
    """List the peers that an answer can be sent to. Those that a rule sends to come first."""
    settings = context.node.settings
    ae_titles = [ae_title for ae_title, peer in settings.peers.items() if peer.port or peer.url]
    rule_targets = {rule.send_to for rule in settings.rules}
    return sorted(ae_titles, key=lambda ae_title: ae_title not in rule_targets)


@router.post(_ANSWER + "/send", name="send", status_code=202)
def send_answer(answer_kos: str, body: SendRequest, context: ReaderContext) -> SendReceipt:
    """Put the answer's images and KOS in the outbox, unless the peer has or will get these hits."""
    answer = require_answer(context.store, answer_kos)
    if answer.query.kind == "lesion" and not answer.query.confirmed:
        raise InputError("an unconfirmed detection is never sent: mark or confirm it first")
    if body.peer not in list_destinations(context):
        raise InputError("that is not a peer with a port or a url: see [peers] in the settings")
    if len(answer.hits) > MAX_CARDS or not (answer.hits or answer.prior):
        raise InputError(f"an answer is sent with 1 to {MAX_CARDS} hits, not {len(answer.hits)}")
    with context.store.write() as txn:
        earlier = [
            delivery
            for delivery in _list_same_deliveries(txn, answer)
            if delivery.peer == body.peer and (not body.again or OUTBOX.has(txn, delivery.id))
        ]
        if earlier:
            return SendReceipt(**vars(listing.create_outbox_row(txn, earlier[-1])), is_repeat=True)
        delivery = outbox.enqueue_answer(txn, answer, body.peer, context.actor)
        return SendReceipt(**vars(listing.create_outbox_row(txn, delivery)), is_repeat=False)


@router.get(_ANSWER + "/deliveries")
def list_deliveries(answer_kos: str, context: ReaderContext) -> list[listing.DeliveryRow]:
    """Return the latest delivery of these hits to each peer that has them or will get them."""
    answer = require_answer(context.store, answer_kos)
    with context.store.read() as txn:
        latest = {delivery.peer: delivery for delivery in _list_same_deliveries(txn, answer)}
        return [listing.create_outbox_row(txn, delivery) for delivery in latest.values()]


def _list_same_deliveries(txn: Txn, answer: Answer) -> list[Delivery]:
    """Return the deliveries in force, oldest first, with this query, prior, hits and labels."""

    def get_content(compared: Answer) -> object:
        hits = [(hit.case, hit.card_label, hit.later_scans) for hit in compared.hits]
        return compared.query, compared.prior, hits

    def is_same(delivery: Delivery) -> bool:
        stored = ANSWERS.get(txn, delivery.kos_uid)
        return delivery.kos_uid == answer.kos_uid or (
            stored is not None
            and get_content(stored.answer) == get_content(answer)
            and delivery.identity_revision == get_identity_revision(txn, study_uid)
        )

    study_uid = answer.query.study_uid
    return [
        delivery
        for delivery in outbox.list_study_deliveries(txn, study_uid)
        if delivery.locator.study_uid == study_uid
        and outbox.is_sent_or_queued(txn, delivery)
        and is_same(delivery)
        and not outbox.is_replaced(txn, delivery)
    ]


def require_answer(store: Store, answer_kos: str) -> Answer:
    """Raises NotFoundError if the answer is unknown, and InputError if a hit is now excluded."""
    with store.read() as txn:
        stored = ANSWERS.get(txn, answer_kos)
        if stored is None:
            raise NotFoundError("unknown answer: it may have expired, so ask again")
        check_hits_eligible(txn, store.exclusions.load(), stored.answer)
    return stored.answer


def build_image_response(
    context: RequestContext, size_px: int, case: Case, reference: Case | None = None
) -> Response:
    """Render `case` as a PNG, in the display settings of `reference` if given."""
    store = context.store
    with store.read() as txn:
        render_input = RenderInput.from_case(store, txn, case)
        reference_input = RenderInput.from_case(store, txn, reference) if reference else None
    context.audit_view(case.study_uid, "picture")
    png = context.workers.call(pixels.render_case_png, render_input, size_px, reference_input)
    return Response(png, media_type="image/png")


def get_hit(answer: Answer, rank: int) -> Hit:
    if not 1 <= rank <= len(answer.hits):
        raise NotFoundError(f"unknown rank: the answer has {len(answer.hits)} hits")
    return answer.hits[rank - 1]
