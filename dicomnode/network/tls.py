"""DICOM TLS (PS3.15 B.12): version 1.2 or later, and both sides show a certificate."""

import ssl
from pathlib import Path

from dicomnode.settings.sections import DicomTlsSettings
from retrieval.errors import InputError
from retrieval.paths import is_file

MISSING_TLS_MESSAGE = "a peer has tls = true, but the settings have no [dicom.tls]"


def create_tls_context(tls: DicomTlsSettings | None, *, as_server: bool) -> ssl.SSLContext:
    """Return a context for mutual authentication. Raises InputError if `tls` is unusable."""
    if tls is None:
        raise InputError(MISSING_TLS_MESSAGE)
    for name, path in (
        ("certificate", tls.certificate),
        ("key", tls.key),
        ("trusted", tls.trusted),
    ):
        if not is_file(path):
            raise InputError(f"dicom.tls.{name}: there is no file {path}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if as_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.CERT_REQUIRED
    # Any certificate in `trusted` ends a chain: a root, an issuing CA, or the peer's own.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    load_certificate_chain(context, tls.certificate, tls.key, "dicom.tls")
    try:
        context.load_verify_locations(tls.trusted)
    except OSError as error:
        raise InputError(f"dicom.tls: {tls.trusted} holds no readable PEM certificate") from error
    return context


def load_certificate_chain(
    context: ssl.SSLContext, certificate: Path, key: Path, section: str
) -> None:
    """Load `certificate` and `key`, or raise InputError that names the settings `section`."""
    try:
        context.load_cert_chain(certificate, key, password="")  # never prompts
    except OSError as error:
        raise InputError(
            f"{section}: {certificate} and {key} are not a readable PEM certificate and its "
            "unencrypted key"
        ) from error
