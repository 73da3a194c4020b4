"""One node for most tests. A study's description picks its rule, and so its peer."""

import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from dicomnode.network.negotiation import VERIFICATION
from tests.local_node import create_marked_study
from tests.network.helpers import format_peer_settings, run_storage_scp
from tests.orthanc import Orthanc
from tests.ports import find_free_port
from tests.routing.helpers import FORWARD_SCRIPT, RoutingNode, create_modalities, format_rule


@pytest.fixture(scope="package")
def peers(tmp_path_factory):
    """`orthanc` forwards marks alone. `statuses` holds the next responses of FLAKY, and
    `abort_study_uids` the studies for which it aborts the association.
    """
    marks_only = FORWARD_SCRIPT.replace("CT = true, PT = true,", "")
    assert marks_only != FORWARD_SCRIPT
    directory, statuses, abort_study_uids = tmp_path_factory.mktemp("orthanc"), [], set()

    def respond(event):
        status = statuses.pop(0) if statuses else 0
        if status == "drop" or event.dataset.StudyInstanceUID in abort_study_uids:
            event.assoc.abort()
        return 0 if status == "drop" else status

    with ExitStack() as stack:
        sink_port, received = stack.enter_context(run_storage_scp())
        flaky_port, offered = stack.enter_context(run_storage_scp(get_status=respond))
        echo_only_port, _ = stack.enter_context(run_storage_scp(contexts=[VERIFICATION]))
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        orthanc = Orthanc(directory, lua=marks_only, plugins=["OrthancDicomWeb"], ae_title="BYGET")
        # Or it would go on using an association that it opened under its last title.
        orthanc.settings["DicomAssociationCloseDelay"] = 0
        ports = {
            "SINK": sink_port,
            "FLAKY": flaky_port,
            "ECHOONLY": echo_only_port,
            "SILENT": silent.getsockname()[1],
        }
        ports |= {ae_title: find_free_port() for ae_title in ("DOWN", "DCMTK", "CALLER")}
        yield SimpleNamespace(
            ports=ports,
            received=received,
            offered=offered,
            statuses=statuses,
            abort_study_uids=abort_study_uids,
            silent=silent,
            orthanc=orthanc,
        )


@pytest.fixture(scope="package")
def site(tmp_path_factory, peers):
    orthanc = peers.orthanc
    settings = ['methods = ["comb"]\n[fetch]\nwait_seconds = 0\n']
    settings += [format_peer_settings(ae_title, port) for ae_title, port in peers.ports.items()]
    settings += [format_peer_settings(ae_title) for ae_title in ("VIEWER", "MOVESCU")]
    settings += [
        format_peer_settings(f"BY{model}", orthanc.port, more=f'fetch_by = "{model}"')
        for model in ("GET", "MOVE")
    ]
    settings += [format_peer_settings("WEB", more=f'url = "{orthanc.url}/dicom-web"')]
    ae_titles = ("SINK", "FLAKY", "ECHOONLY", "SILENT", "DOWN", "DCMTK", "BYGET", "WEB")
    rule_options = "count = 3\nmax_lesions = 2"
    settings += [
        format_rule(ae_title, rule_options, StudyDescription=f"*{ae_title}*")
        for ae_title in ae_titles
    ]
    long_timeout = "timeout_seconds = 600"  # so that SILENT does not time out
    with RoutingNode(
        tmp_path_factory.mktemp("site"), dicom=long_timeout, more="".join(settings)
    ) as node:
        orthanc.modalities = create_modalities(node.port)
        for look in range(4):
            _, images, marks, _ = create_marked_study(f"Earlier{look}", look, description="SINK")
            node.store_datasets([*images, marks])
        node.wait_until_idle()
        yield node
        peers.silent.close()


@pytest.fixture(scope="package")
def orthanc(peers, site):
    with peers.orthanc as running:
        yield running
