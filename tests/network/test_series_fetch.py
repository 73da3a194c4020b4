"""Fetching a series from peers whose responses say little about the objects that they send."""

from itertools import count, product

import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from dicomnode.dicom.sop_classes import CT_FOR_PROCESSING_CLASSES, IMAGE_CLASSES
from dicomnode.network import series_fetch, series_transfer
from dicomnode.network.c_store import MAX_CONTEXTS, build_receive_contexts
from dicomnode.network.client import (
    ConnectionLostError,
    RequestRefusedError,
    UnsupportedSopClassError,
)
from dicomnode.network.negotiation import LOSSLESS_SYNTAXES, STORAGE_SYNTAXES, STUDY_GET, STUDY_MOVE
from dicomnode.network.series_fetch import detect_retrieve_model, fetch_series
from dicomnode.storage import eviction
from dicomnode.storage.catalogue import list_instances
from dicomnode.storage.expected_series import is_expected
from dicomnode.storage.triggers import LIVE_SERIES
from tests.network.helpers import (
    InProcessNode,
    create_images,
    format_peer_settings,
    run_storage_scp,
)
from tests.network.scripted_archive import PENDING, ScriptedArchive, ScriptedRetrieve
from tests.network.test_client import create_client_settings
from tests.orthanc import Orthanc
from tests.ports import find_free_port

TIMEOUT_SECONDS = 2
IMAGE_COUNT = 6
BOTH_MODELS = pytest.mark.parametrize("ae_title", ["GET", "MOVE"])
SHORT_TIMEOUT = pytest.mark.usefixtures("short_timeout")
_study_numbers = count()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    pacs_port = find_free_port()
    peers = [
        format_peer_settings(by.upper(), pacs_port, more=f'fetch_by = "{by}"')
        for by in ("get", "move")
    ]
    settings = "".join([*peers, format_peer_settings("PACS", pacs_port)])
    with InProcessNode(tmp_path_factory.mktemp("node"), more=settings) as local:
        local.pacs_port = pacs_port
        yield local


@pytest.fixture
def short_timeout(node, monkeypatch):
    """For the node as a client, in the tests that must outlast its timeout."""
    settings = node.node.settings
    dicom_settings = settings.dicom.model_copy(update={"timeout_seconds": TIMEOUT_SECONDS})
    monkeypatch.setattr(
        node.node, "settings", settings.model_copy(update={"dicom": dicom_settings})
    )
    for module in (series_transfer, series_fetch):
        monkeypatch.setattr(module, "GRACE_SECONDS", 0.5)


@pytest.fixture
def series():
    return create_images(f"transfer{next(_study_numbers)}", count=IMAGE_COUNT)


def serve_archive(node, series, script=ScriptedRetrieve.complete, **options):
    return ScriptedArchive(node.port, series, script, **options).serve(node.pacs_port)


def fetch_from(node, ae_title, series):
    first = series[0]
    return fetch_series(node.node, ae_title, first.StudyInstanceUID, first.SeriesInstanceUID)


def get_series_state(node, series):
    """Return whether any of the series came live, and whether more of it is expected."""
    series_uid = series[0].SeriesInstanceUID
    with node.node.store.read() as txn:
        return LIVE_SERIES.has(txn, series_uid), is_expected(txn, series_uid)


@pytest.mark.parametrize("counts", [{}, {"completed": 1}, {"completed": IMAGE_COUNT}])
@pytest.mark.parametrize("supports_find", [True, False])
def test_success_before_the_objects_is_awaited(node, series, counts, supports_find):
    def respond_first(retrieve):
        retrieve.respond(0, **counts)
        retrieve.send_later(retrieve.matches, 0.02)

    with serve_archive(node, series, respond_first, supports_find=supports_find):
        assert fetch_from(node, "MOVE", series) == IMAGE_COUNT
    is_verified = supports_find or counts == {"completed": IMAGE_COUNT}
    assert get_series_state(node, series) == (False, not is_verified)


@pytest.mark.parametrize("is_aborted", [False, True])
@SHORT_TIMEOUT
def test_objects_may_flow_longer_than_the_timeout_without_any_response(node, series, is_aborted):
    def send_silently(retrieve):
        retrieve.send(retrieve.matches[:1])
        retrieve.send_later(retrieve.matches[1:], TIMEOUT_SECONDS / 4.5)
        if is_aborted:
            retrieve.association.abort()

    with serve_archive(node, series, send_silently) as archive:
        assert fetch_from(node, "MOVE", series) == IMAGE_COUNT
    assert archive.requests == [("SERIES", IMAGE_COUNT)]
    assert get_series_state(node, series) == (False, False)


@BOTH_MODELS
@SHORT_TIMEOUT
def test_endless_pending_after_the_last_object_ends_as_success(node, series, ae_title):
    def never_finish(retrieve):
        retrieve.send(retrieve.matches)
        retrieve.respond_pending(remaining=0, completed=len(retrieve.matches))

    with serve_archive(node, series, never_finish):
        assert fetch_from(node, ae_title, series) == IMAGE_COUNT
        expected_model = STUDY_GET if ae_title == "GET" else STUDY_MOVE
        assert detect_retrieve_model(node.node.settings, ae_title) == expected_model


@SHORT_TIMEOUT
def test_endless_pending_without_objects_is_a_refusal(node, series, monkeypatch):
    monkeypatch.setattr(series_transfer, "KEEP_ALIVE_TIMEOUTS", 1)
    with (
        serve_archive(node, series, lambda retrieve: retrieve.respond_pending(remaining=6)),
        pytest.raises(RequestRefusedError, match="has stalled"),
    ):
        fetch_from(node, "MOVE", series)
    assert get_series_state(node, series) == (False, True)


@SHORT_TIMEOUT
def test_pending_responses_extend_the_wait_for_a_recall_from_tape(node, series):
    def recall_slowly(retrieve):
        retrieve.respond_pending(25, remaining=IMAGE_COUNT)
        retrieve.complete()

    with serve_archive(node, series, recall_slowly):
        assert fetch_from(node, "MOVE", series) == IMAGE_COUNT


@SHORT_TIMEOUT
def test_objects_that_arrive_after_the_fetch_has_failed_are_not_live(node, series):
    queued = []

    def queue_then_refuse(retrieve):
        retrieve.respond(0xA701 if queued else 0)
        queued.append(retrieve)

    with serve_archive(node, series, queue_then_refuse):
        for expected_message in ("sent nothing", "status A701"):
            with pytest.raises(RequestRefusedError, match=expected_message):
                fetch_from(node, "MOVE", series)
        queued[0].send(series)
    assert {image.SOPInstanceUID for image in series} <= set(node.get_instances())
    assert get_series_state(node, series) == (False, True)


def test_series_that_was_refused_is_live_when_it_is_forwarded(node, series):
    with serve_archive(node, series, lambda retrieve: retrieve.respond(0xC000)) as archive:
        with pytest.raises(RequestRefusedError, match="status C000"):
            fetch_from(node, "MOVE", series)
        association = archive.call_node()
        association.send_c_store(series[0])
        association.release()
    assert get_series_state(node, series) == (True, False)


@BOTH_MODELS
@SHORT_TIMEOUT
def test_retry_requests_only_the_missing_objects(node, series, ae_title, monkeypatch):
    monkeypatch.setattr(series_fetch, "MAX_UIDS_PER_REQUEST", 3)

    def stall_once(retrieve):
        retrieve.archive.script = ScriptedRetrieve.complete
        retrieve.send(retrieve.matches[:2])
        retrieve.respond(PENDING, completed=2, remaining=4)

    with serve_archive(node, series, stall_once) as archive:
        with pytest.raises(ConnectionLostError, match="no object arrived"):
            fetch_from(node, ae_title, series)
        for _ in range(2):
            assert fetch_from(node, ae_title, series) == IMAGE_COUNT
    assert archive.requests == [("SERIES", IMAGE_COUNT), ("IMAGE", 3), ("IMAGE", 1)]


@BOTH_MODELS
def test_evicted_objects_count_as_missing(node, series, ae_title):
    def respond_first(retrieve):
        retrieve.respond(0, completed=1)
        retrieve.send_later(retrieve.matches, 0.1)

    node.store_datasets(series)
    with node.node.store.write() as txn:
        for instance in list_instances(txn, series[0].SeriesInstanceUID)[:2]:
            eviction.mark_evicted(txn, instance)
    script = respond_first if ae_title == "MOVE" else ScriptedRetrieve.complete
    with serve_archive(node, series, script) as archive:
        fetch_from(node, ae_title, series)
    with node.node.store.read() as txn:
        assert not any(
            eviction.EVICTED_INSTANCES.has(txn, image.SOPInstanceUID) for image in series
        )
    assert archive.requests == [("IMAGE", 2)]


def send_first_only(retrieve):
    del retrieve.matches[1:]
    retrieve.complete()


@BOTH_MODELS
@pytest.mark.parametrize(
    "serve_image_level",
    [lambda r: r.respond(0xA900), lambda r: r.association.abort(), send_first_only],
    ids=["refuses", "aborts", "takes no list"],
)
@SHORT_TIMEOUT
def test_peer_without_image_level_is_asked_for_the_series(
    node, series, ae_title, serve_image_level
):
    def serve_retrieve(retrieve):
        (serve_image_level if retrieve.level == "IMAGE" else ScriptedRetrieve.complete)(retrieve)

    node.store_datasets(series[:2])
    with serve_archive(node, series, serve_retrieve) as archive:
        assert fetch_from(node, ae_title, series) == IMAGE_COUNT
    assert archive.requests == [("IMAGE", 4), ("SERIES", IMAGE_COUNT)]


@pytest.mark.parametrize(
    ("stored_indices", "series_attributes"),
    [([0], {"NumberOfSeriesRelatedInstances": IMAGE_COUNT}), ([0, 4], {})],
)
def test_truncated_list_of_instances_is_not_used(node, series, stored_indices, series_attributes):
    node.store_datasets([series[index] for index in stored_indices])
    with serve_archive(node, series, find_limit=3, series_attributes=series_attributes) as archive:
        assert fetch_from(node, "GET", series) == IMAGE_COUNT
    assert archive.requests == [("SERIES", IMAGE_COUNT)]


@SHORT_TIMEOUT
def test_objects_that_are_sent_again_count_as_progress(node, series):
    def send_silently(retrieve):
        retrieve.send(retrieve.matches, TIMEOUT_SECONDS / 4.5)
        retrieve.respond(0, completed=IMAGE_COUNT)

    node.store_datasets(series[:-1])
    with serve_archive(node, series, send_silently, supports_find=False):
        assert fetch_from(node, "MOVE", series) == IMAGE_COUNT


def test_object_that_always_fails_does_not_bring_the_series_again(node, series):
    node.store_datasets(series[1:])
    with (
        serve_archive(node, series, lambda r: r.respond(0xA702, failed=1)) as archive,
        pytest.raises(RequestRefusedError, match="status A702"),
    ):
        fetch_from(node, "MOVE", series)
    assert archive.requests == [("IMAGE", 1)]


def test_peer_without_retrieval_is_not_an_outage():
    with (
        run_storage_scp(contexts=[uid.MRImageStorage]) as (port, _),
        pytest.raises(UnsupportedSopClassError, match="offers no Study Root retrieval"),
    ):
        detect_retrieve_model(create_client_settings(port), "PACS")


def test_every_stored_syntax_has_a_context_of_its_own_for_every_image_class():
    proposed = set()
    for encodings in series_fetch.ENCODING_BATCHES:
        contexts = build_receive_contexts(series_fetch._RECEIVED_CLASSES, encodings)
        assert len(contexts) + 2 <= MAX_CONTEXTS
        first_syntaxes = {c.abstract_syntax: c.transfer_syntax for c in reversed(contexts)}
        assert all(s == [uid.ExplicitVRLittleEndian] for s in first_syntaxes.values())
        proposed |= {(context.abstract_syntax, *context.transfer_syntax) for context in contexts}
    assert {syntax for _, syntax in series_fetch.ENCODING_BATCHES[0]} <= set(LOSSLESS_SYNTAXES)
    indexed_classes = [*IMAGE_CLASSES, uid.SegmentationStorage]
    assert set(series_fetch.ENCODING_BATCHES[0]) >= set(product(indexed_classes, LOSSLESS_SYNTAXES))
    assert proposed >= set(
        product([*indexed_classes, *CT_FOR_PROCESSING_CLASSES], STORAGE_SYNTAXES)
    )


@pytest.mark.parametrize("sop_class", sorted(CT_FOR_PROCESSING_CLASSES))
def test_get_receives_ct_images_for_processing(node, series, sop_class):
    for image in series:
        image.SOPClassUID = image.file_meta.MediaStorageSOPClassUID = sop_class
    with serve_archive(node, series):
        assert fetch_from(node, "GET", series) == IMAGE_COUNT


def relabel_as_compressed(series, syntaxes):
    """No peer of these tests decodes pixels, so the frames need not be valid codestreams."""
    for image, syntax in zip(series, syntaxes, strict=True):
        image.file_meta.TransferSyntaxUID = syntax
        if syntax.is_compressed:
            image.PixelData = encapsulate([image.PixelData])
            image["PixelData"].VR, image["PixelData"].is_undefined_length = "OB", True


def get_stored_syntaxes(node, series):
    stored = node.get_instances()
    return [stored[image.SOPInstanceUID].transfer_syntax_uid for image in series]


MIXED_SYNTAXES = [
    *(uid.ExplicitVRLittleEndian, uid.JPEGLSLossless, uid.JPEG2000Lossless),
    *(uid.JPEG2000Lossless, uid.RLELossless, uid.JPEG2000),
]


@pytest.mark.parametrize("supports_find", [True, False])
def test_get_from_a_peer_that_cannot_transcode(node, series, supports_find):
    relabel_as_compressed(series, MIXED_SYNTAXES)
    with serve_archive(node, series, supports_find=supports_find):
        assert fetch_from(node, "GET", series) == IMAGE_COUNT
    assert get_stored_syntaxes(node, series) == MIXED_SYNTAXES


def test_orthanc_sends_compressed_missing_and_queued_objects(node, tmp_path):
    compressed, by_get, by_move = (create_images(name, count=IMAGE_COUNT) for name in "xyz")
    relabel_as_compressed(compressed, MIXED_SYNTAXES)
    pacs = Orthanc(tmp_path, {"DICOMNODE": node.port}, SynchronousCMove=False)
    pacs.port = node.pacs_port
    with pacs:
        pacs.upload(*compressed, *by_get, *by_move)
        assert fetch_from(node, "GET", compressed) == IMAGE_COUNT
        for ae_title, series in (("GET", by_get), ("MOVE", by_move)):
            node.store_datasets(series[:2])
            assert fetch_from(node, ae_title, series) == IMAGE_COUNT
            assert node.read_audit_log().count(series[0].SOPInstanceUID) == 1
    assert get_stored_syntaxes(node, compressed) == MIXED_SYNTAXES
    assert get_series_state(node, by_move) == (False, False)
