"""Checks the tables of the conformance statement against the code."""

import re
from itertools import chain
from pathlib import Path

from dicomnode.dicom import decoder, header
from dicomnode.dicom.sop_classes import ANNOTATION_KIND_BY_SOP_CLASS, IMAGE_CLASSES
from dicomnode.dicom.transfer_syntaxes import LOSSY_SYNTAXES
from dicomnode.network import (
    admission,
    association,
    codec,
    listener,
    negotiation,
    pdu,
    retrieve,
    server,
    similarity_keys,
)
from dicomnode.network.admission import RejectionReason
from dicomnode.network.dimse import StatusCode
from dicomnode.network.server import SERVICES
from dicomnode.search import browse
from dicomnode.search.query import MAX_COUNT
from dicomnode.search.resolution import INDEXING_TIMEOUT_SECONDS
from dicomnode.settings import Settings
from dicomnode.storage.commitments import CommitmentFailure

ROOT = Path(__file__).parents[2]
STATEMENT = (ROOT / "docs" / "conformance.md").read_text()
SOURCES = {path: path.read_text() for path in (ROOT / "dicomnode").rglob("*.py")}


def read_statement_table(heading):
    """Return the cells of the first table under a heading."""
    rows = re.search(rf"# {heading}\n.*?\|---\|\n(.*?)\n(\n|$)", STATEMENT, re.S)[1]
    return [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


def test_services_roles_and_rights():
    rows = {
        "storage" if name == "Storage" else uid: rest
        for name, uid, *rest in read_statement_table("Services")
    }
    provided = {
        "storage" if uid in negotiation.STORAGE_CLASSES else uid: service.required_right or ""
        for service in SERVICES
        for uid in service.sop_classes
    }
    used = {negotiation.VERIFICATION, negotiation.STUDY_FIND, negotiation.WORKLIST_FIND}
    used |= {negotiation.STUDY_GET, negotiation.STUDY_MOVE}
    assert {uid: right for uid, (scp, _, right) in rows.items() if scp == "yes"} == provided
    assert {uid for uid, (_, scu, _) in rows.items() if scu == "yes"} == {*used, "storage"}


def test_storage_classes():
    rows = read_statement_table("Storage SOP classes")
    read = {uid: use for _, uids, use in rows for uid in uids.split(", ")}
    marks = {uid: "marks" for uid, kind in ANNOTATION_KIND_BY_SOP_CLASS.items() if kind != "dose"}
    assert read == dict.fromkeys(IMAGE_CLASSES, "images") | marks
    rows = read_statement_table("Other storage classes")
    stored_only = [uid for _, uids in rows for uid in uids.split(", ")]
    assert sorted([*read, *stored_only]) == sorted(negotiation.STORAGE_CLASSES)


def test_transfer_syntaxes():
    rows = [uids.split(", ") for _, uids in read_statement_table("Transfer syntaxes")]
    assert sorted(chain(*rows)) == sorted(negotiation.STORAGE_SYNTAXES)
    assert rows[0] == list(negotiation.UNCOMPRESSED_SYNTAXES)
    assert rows[-1] == list(LOSSY_SYNTAXES)


def test_defaults_and_names():
    tls = dict.fromkeys(("certificate", "key", "trusted"), "file.pem")
    dicom = Settings.model_validate({"dicom": {"tls": tls}}).dicom
    assert f"`{dicom.ae_title}`, on port {dicom.port}, or {dicom.tls.port} for TLS" in STATEMENT
    assert f"called AE title [`{dicom.similar_ae_title}`]" in STATEMENT
    assert negotiation.IMPLEMENTATION_UID in STATEMENT
    assert f"Version Name is {negotiation.IMPLEMENTATION_NAME}." in STATEMENT
    assert (
        f"`{similarity_keys.CREATOR}`, in any block of group {similarity_keys.GROUP:04X}"
        in STATEMENT
    )


def test_limits():
    assert [
        int(value.replace(",", "")) for _, value, _ in read_statement_table("Fixed limits")
    ] == [
        pdu.MAX_PDU_BYTES,
        server.HANDSHAKE_TIMEOUT_SECONDS,
        listener.MAX_PENDING_CONNECTIONS,
        admission.MAX_CONCURRENT_LARGE_OBJECTS,
        header.MAX_ELEMENTS,
        header.MAX_NESTED_ELEMENTS,
        decoder.MAX_DECODED_BYTES,
        association.MAX_QUERY_BYTES,
        codec.MAX_KEYS,
        codec.MAX_KEY_BYTES,
        retrieve.MAX_INSTANCES,
        MAX_COUNT,
        INDEXING_TIMEOUT_SECONDS,
    ]
    assert f"Objects of over {admission.LARGE_OBJECT_BYTES >> 20} MiB" in STATEMENT


def test_statuses_and_reasons():
    assert [int(row[0], 16) for row in read_statement_table("Statuses")] == sorted(StatusCode)
    assert [int(row[0], 16) for row in read_statement_table("Storage commitment")] == sorted(
        CommitmentFailure
    )
    assert [f"({row[0]})" for row in read_statement_table("Rejections")] == [
        str(r.value) for r in RejectionReason
    ]


def test_query_keys():
    keywords = set()
    for level, *cells in read_statement_table("Query keys"):
        matched, returned = (set(re.findall(r"\w+", cell)) for cell in cells)
        keywords |= matched | returned
        assert keywords == set(browse.KEYWORDS_BY_LEVEL[level])
        assert returned == (matched | returned) & browse.COUNT_KEYWORDS
    assert keywords == set(chain(*browse.KEYWORDS_BY_LEVEL.values()))


def test_similarity_keys():
    rows = read_statement_table("Similarity keys")
    assert {
        name: (int(element[2:], 16), vr) for element, vr, name, _ in rows
    } == similarity_keys.SIMILARITY_KEYS


def test_the_manual_lists_the_audited_actions():
    sources = "".join(text for path, text in SOURCES.items() if path.parent.name == "network")
    actions = set(re.findall(r'audit\.record[(,]\s*[\w.]+,\s*"(\w+)"', sources))
    section = (ROOT / "docs" / "operation.md").read_text().partition("## The audit log")[2]
    assert "query" in actions
    assert actions <= set(re.findall(r"`(\w+)`", section))


def test_only_one_module_uses_pynetdicom_internals():
    internal = re.compile(
        r"from pynetdicom(\.(_|dul|fsm|dimse\b|dimse_messages)| import .*\b_)"
        r"|\b(association|assoc)\._"
    )
    assert [path.name for path, text in SOURCES.items() if internal.search(text)] == [
        "association.py"
    ]
