"""`trusted` may hold a peer's own certificate, its issuing CA's, or the root's."""

import ssl
import subprocess

import pytest
from pynetdicom import AE

from dicomnode.network.client import connect_to_peer
from dicomnode.network.negotiation import VERIFICATION
from dicomnode.util.errors import PeerError
from tests.network.helpers import format_peer_settings
from tests.prerequisites import require_program

CA_EXTENSIONS = ("keyUsage=keyCertSign",)
LEAF_EXTENSIONS = ("subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE")
TRUST_CASES = [
    *(("pacs", True), ("issuing", True), ("root", True)),
    *(("sibling", False), ("other-issuing", False)),
]


@pytest.fixture(scope="module")
def pem_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pem")
    for name, issuer, extensions in (
        ("root", None, CA_EXTENSIONS),
        ("issuing", "root", CA_EXTENSIONS),
        ("other-issuing", "root", CA_EXTENSIONS),
        ("pacs", "issuing", LEAF_EXTENSIONS),
        ("sibling", "issuing", LEAF_EXTENSIONS),
        ("node", None, LEAF_EXTENSIONS),
    ):
        options = f"-subj /CN={name} -out {name}.pem -keyout {name}.key"
        options += f" -CA {issuer}.pem -CAkey {issuer}.key" if issuer else ""
        options += "".join(f" -addext {extension}" for extension in extensions)
        options += " -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        command = [require_program("openssl"), "req", *options.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
    chain = "".join((directory / f"{name}.pem").read_text() for name in ("pacs", "issuing"))
    (directory / "chain.pem").write_text(chain)
    return directory


def create_pacs_context(pem_directory, protocol):
    context = ssl.SSLContext(protocol)
    context.load_cert_chain(pem_directory / "chain.pem", pem_directory / "pacs.key")
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def can_node_echo(node):
    try:
        with connect_to_peer(node.node.settings, "PACS", VERIFICATION) as connection:
            connection.send_echo()
    except PeerError as error:
        assert "failed the TLS handshake" in str(error)
        return False
    return True


@pytest.mark.parametrize(("trusted_name", "is_trusted"), TRUST_CASES)
def test_any_certificate_of_the_chain_is_a_trust_anchor(
    start_node, pem_directory, trusted_name, is_trusted
):
    pacs = AE("PACS")
    pacs.add_supported_context(VERIFICATION)
    pacs.add_requested_context(VERIFICATION)
    server_context = create_pacs_context(pem_directory, ssl.PROTOCOL_TLS_SERVER)
    client_context = create_pacs_context(pem_directory, ssl.PROTOCOL_TLS_CLIENT)
    server = pacs.start_server(("127.0.0.1", 0), block=False, ssl_context=server_context)
    try:
        node = start_node(
            dicom=f'[dicom.tls]\nport = 0\ncertificate = "{pem_directory}/node.pem"\n'
            f'key = "{pem_directory}/node.key"\ntrusted = "{pem_directory}/{trusted_name}.pem"',
            more=format_peer_settings("PACS", server.server_address[1], more="tls = true"),
        )
        assert can_node_echo(node) == is_trusted
        tls_args = (client_context, None)
        association = pacs.associate("127.0.0.1", node.server.tls_port, tls_args=tls_args)
        assert association.is_established == is_trusted
    finally:
        pacs.shutdown()
