"""What `serve` and `demo` share."""

import signal
import threading

from dicomnode.cli.output import print_line
from dicomnode.service import Service


def install_stop_handlers() -> threading.Event:
    """Return an event that Ctrl-C or SIGTERM sets."""
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    return stop


def print_endpoints(service: Service) -> None:
    settings = service.node.settings
    print_line(f"Data in {settings.data}")
    print_line(f"Web on {service.web.base_url} (`dicomnode console` prints a link that signs in)")
    for name, port in (("HL7", service.hl7.port), ("HL7 with TLS", service.hl7.tls_port)):
        if port:
            print_line(f"{name} on {service.hl7.host}:{port}")
    print_line(f"DICOM on {settings.dicom.host}:{service.dicom.port} as {settings.dicom.ae_title}")
