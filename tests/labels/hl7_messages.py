"""HL7 v2 messages about invented patients, and an MLLP client."""

import socket
import ssl
from contextlib import contextmanager

START_BLOCK, END_BLOCK = b"\x0b", b"\x1c\r"


def format_segment(name, fields):
    """`fields` maps field numbers to values."""
    return "|".join([name, *(fields.get(number, "") for number in range(1, max(fields) + 1))])


def build_message(message_type, *segments, control_id="1", sender="RIS", charset=""):
    header = f"MSH|^~\\&|{sender}||||20300101120000||{message_type}|{control_id}|P|2.5.1"
    return "\r".join([f"{header}||||||{charset}", *segments, ""]).encode()


def format_pid(patient_id, name="", birth_date="", sex=""):
    return format_segment("PID", {3: patient_id, 5: name, 7: birth_date, 8: sex})


def build_radiology(pid, accession, text, status="F", issued="20240101120000", date="", **header):
    request = {
        3: accession,
        4: "^CT Chest",
        7: date,
        18: accession,
        22: issued,
        24: "CT",
        25: status,
    }
    observation = format_segment("OBX", {1: "1", 2: "TX", 3: "18748-4", 5: text, 11: status})
    return build_message("ORU^R01", pid, format_segment("OBR", request), observation, **header)


def build_pathology(pid, date, text, status="F", issued="20240201120000", number="S-1", **header):
    request = {
        3: number,
        4: "11529-5^Surgical pathology",
        7: date,
        22: issued,
        24: "SP",
        25: status,
    }
    fields = {1: "1", 2: "TX", 3: "22637-3^Final diagnosis", 5: text, 11: status}
    segments = format_segment("OBR", request), format_segment("OBX", fields)
    return build_message("ORU^R01", pid, *segments, **header)


def build_merge(former_id, pid):
    return build_message("ADT^A40", pid, f"MRG|{former_id}")


class MllpClient:
    def __init__(self, connection):
        self.connection = connection

    def send_message(self, message):
        """Return the ACK's segments by name, each as a list of fields; None if there is none."""
        return self.send_bytes(START_BLOCK + message + END_BLOCK)

    def send_bytes(self, content):
        response = b""
        try:
            self.connection.sendall(content)
            while not response.endswith(END_BLOCK):
                if not (chunk := self.connection.recv(4096)):
                    return None
                response += chunk
        except ConnectionError, ssl.SSLError:
            return None
        assert response.startswith(START_BLOCK)
        lines = response[1:-2].decode("latin-1").strip("\r").split("\r")
        return {line[:3]: line.split(line[3]) for line in lines}


@contextmanager
def connect_mllp(port, tls_context=None):
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    with (
        tls_context.wrap_socket(connection, server_hostname="127.0.0.1")
        if tls_context
        else connection as opened
    ):
        yield MllpClient(opened)
