"""With no peers listed, only the node's own Unix user may query and retrieve."""

import os
from types import SimpleNamespace

import pytest
from pydicom.uid import CTImageStorage
from pynetdicom import AE, build_context, build_role, evt

from dicomnode.network import admission, socket_owner
from dicomnode.network.negotiation import STUDY_FIND, STUDY_GET, STUDY_MOVE, VERIFICATION
from tests.network.helpers import create_identifier, create_images, format_peer_settings

NOT_AUTHORISED = 0x0124
RESTRICTED_STATUSES = {"echo": 0, "store": 0} | dict.fromkeys(
    ("find", "get", "move"), NOT_AUTHORISED
)
UNRESTRICTED_STATUSES = {"echo": 0, "store": 0, "find": 0, "get": 0, "move": 0xA801}


def call_each_service(node, host="127.0.0.1"):
    """Return the final status of each service."""
    image = create_images("local user")[0]
    study_keys = create_identifier(StudyInstanceUID=image.StudyInstanceUID)
    sop_classes = (VERIFICATION, CTImageStorage, STUDY_FIND, STUDY_GET, STUDY_MOVE)
    association = AE("VIEWER").associate(
        host,
        node.port,
        [build_context(sop_class) for sop_class in sop_classes],
        ext_neg=[build_role(CTImageStorage, scu_role=True, scp_role=True)],
        evt_handlers=[(evt.EVT_C_STORE, lambda _: 0)],
    )
    statuses = {
        "echo": association.send_c_echo(),
        "store": association.send_c_store(image),
        "find": list(association.send_c_find(study_keys, STUDY_FIND))[-1][0],
        "get": list(association.send_c_get(study_keys, STUDY_GET))[-1][0],
        "move": list(association.send_c_move(study_keys, "NOBODY", STUDY_MOVE))[-1][0],
    }
    association.release()
    return {service: status.Status for service, status in statuses.items()}


def run_node_as_another_user(monkeypatch):
    monkeypatch.setattr(admission, "os", SimpleNamespace(geteuid=lambda: os.geteuid() + 1))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_other_users_may_only_echo_and_store(start_node, monkeypatch, host):
    node = start_node(dicom=f'host = "{host}"')
    assert call_each_service(node, host) == UNRESTRICTED_STATUSES
    run_node_as_another_user(monkeypatch)
    assert call_each_service(node, host) == RESTRICTED_STATUSES


def test_caller_of_unknown_owner_may_only_echo_and_store(node, monkeypatch):
    monkeypatch.setattr(socket_owner, "_SOCKET_TABLES", ())
    assert call_each_service(node) == RESTRICTED_STATUSES


def test_listed_peer_may_run_as_any_user(start_node, monkeypatch):
    run_node_as_another_user(monkeypatch)
    assert (
        call_each_service(start_node(more=format_peer_settings("VIEWER"))) == UNRESTRICTED_STATUSES
    )
