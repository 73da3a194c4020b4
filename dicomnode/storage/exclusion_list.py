"""The exclusion list: patients and studies that are never a hit, or never stored.

It contains only keyed hashes. It is a file rather than a table, so that it survives a
catalogue that is corrupt or restored from a backup.
"""

import errno
import fcntl
import hashlib
import hmac
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dicomnode.storage.files import write_durably
from dicomnode.storage.patients import PatientIdentity, may_be_same
from retrieval.errors import InputError
from retrieval.paths import exists

EXCLUSION_FILE_NAME = "exclusions.json"
_MARKER_NAME = "exclusions.expected"  # distinguishes a lost list from one never written

type _Subject = PatientIdentity | str  # a patient, or a study UID
type ExclusionLevel = Literal["never-hit", "never-stored"]
type ExclusionOrigin = Literal["manual", "forget", "sync", "confidentiality"]


class Exclusion(Struct, frozen=True, omit_defaults=True):
    """One patient, or one study. Each attribute of `patient` is hashed separately."""

    id: str
    level: ExclusionLevel
    origin: ExclusionOrigin
    added: int  # seconds since 1970
    patient: PatientIdentity | None = None
    study_digest: str = ""
    parent_id: str = ""  # of the entry that this one was derived from, and is removed with
    filed_under: PatientIdentity | None = None  # of a study that is excluded through its patient


class _ExclusionFile(Struct):
    key: str
    entries: list[Exclusion]
    merged_version: str = ""  # of the list in the replaced data directory, when it was last merged


class ExclusionList:
    """One version of the list. Only `ExclusionStore.edit` writes changes to disk."""

    def __init__(
        self, key: str, entries: Iterable[Exclusion] = (), merged_version: str = ""
    ) -> None:
        self.key, self.merged_version = key, merged_version
        self.entries: dict[str, Exclusion] = {}
        self._by_digest: defaultdict[str, list[Exclusion]] = defaultdict(list)
        for entry in entries:
            self.add(entry)

    def find_entries(
        self, identities: Iterable[PatientIdentity] = (), study_uid: str = ""
    ) -> list[Exclusion]:
        """Return the entries for `study_uid`, and for any patient who may be in `identities`."""
        if not self.entries:
            return []
        matches = [*self._by_digest.get(self._hash("study", study_uid), ())]
        for identity in identities:
            for hashed in (self.hash_identity(identity), self.hash_identity(identity, loose=True)):
                candidates = self._by_digest.get(hashed.patient_id, ())
                matches += (c for c in candidates if c.patient and may_be_same(c.patient, hashed))
        return [entry for entry in dict.fromkeys(matches) if entry.id in self.entries]

    def create_entry(
        self, subject: _Subject, level: ExclusionLevel, origin: ExclusionOrigin
    ) -> Exclusion:
        """Return the entry for a patient or a study UID, without adding it."""
        patient, study_digest = None, ""
        if isinstance(subject, str):
            study_digest = self._hash("study", subject)
        else:
            is_loose = level == "never-hit" and origin != "confidentiality"
            patient = self.hash_identity(subject, is_loose)
        if not (study_digest or (patient and patient.patient_id)):
            raise InputError("an empty PatientID or study UID cannot be excluded")
        content = msgspec.to_builtins(patient), study_digest, level, origin
        entry_id = self._hash("entry", repr(content))[:16]
        return Exclusion(entry_id, level, origin, int(time.time()), patient, study_digest)

    def derive_entry(
        self, parent: Exclusion, subject: _Subject, filed_under: PatientIdentity | None = None
    ) -> Exclusion:
        """Return an entry that extends `parent` to a study of the patient, or to another ID."""
        entry = self.create_entry(subject, parent.level, parent.origin)
        hashed = self.hash_identity(filed_under) if filed_under else None
        return replace(entry, parent_id=parent.parent_id or parent.id, filed_under=hashed)

    def add(self, entry: Exclusion) -> bool:
        """Add `entry`. Return False if the list already has it."""
        existing = self.entries.get(entry.id)
        if existing and (entry.parent_id or not existing.parent_id):
            return False
        self.entries[entry.id] = entry
        digest = entry.patient.patient_id if entry.patient else entry.study_digest
        self._by_digest[digest].append(entry)
        return True

    def remove(self, entry_ids: Iterable[str]) -> None:
        """Remove entries, and those derived from them."""
        removed = set(entry_ids)
        others = (e for e in self.entries.values() if removed.isdisjoint((e.id, e.parent_id)))
        self.entries = {entry.id: entry for entry in others}

    def hash_identity(self, identity: PatientIdentity, loose: bool = False) -> PatientIdentity:
        """A `loose` ID ignores case, punctuation and leading zeros, as spreadsheets may."""
        patient_id = identity.patient_id
        loose_id = patient_id and (re.sub(r"[\W_]", "", patient_id.casefold()).lstrip("0") or "0")
        return PatientIdentity(
            self._hash("loose id", loose_id) if loose else self._hash("id", patient_id),
            self._hash("issuer", identity.issuer),
            self._hash("name", identity.name),
            self._hash("birth date", identity.birth_date),
            self._hash("sex", identity.sex),
        )

    def encode(self) -> bytes:
        entries = list(self.entries.values())
        return msgspec.json.encode(_ExclusionFile(self.key, entries, self.merged_version))

    def _hash(self, purpose: str, value: str) -> str:
        message = f"{purpose}\0{value}".encode(errors="backslashreplace")
        return hmac.digest(self.key.encode(), message, "sha256").hex()[:24] if value else ""


class ExclusionStore:
    """The list of one data directory, shared by every thread and process that opens it."""

    def __init__(self, data_directory: Path, create_key: Callable[[], str]) -> None:
        self._path = data_directory.absolute() / EXCLUSION_FILE_NAME
        self._marker_path = self._path.with_name(_MARKER_NAME)
        self._create_key = create_key
        self._cached: tuple[object, ExclusionList] | None = None

    def load(self) -> ExclusionList:
        """Return the current list. The file is parsed only if it has changed."""
        try:
            status = self._path.stat()
            version = status.st_ino, status.st_mtime_ns, status.st_size
        except FileNotFoundError:
            version = None
        cached = self._cached
        if cached is None or cached[0] != version or (version is None and self._is_expected()):
            cached = self._cached = version, self._read()
        return cached[1]

    @contextmanager
    def edit(self, may_be_lost: bool = False) -> Iterator[ExclusionList]:
        """Yield a private copy of the list. It is on disk when the block ends without an error."""
        lock_path = self._path.with_suffix(".lock")
        with os.fdopen(os.open(lock_path, os.O_CREAT | os.O_RDWR, 0o600), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                exclusions = self._read()
            except UnreadableListError:
                if not may_be_lost:
                    raise
                exclusions = ExclusionList(self._create_key())
            before = dict(exclusions.entries), exclusions.merged_version
            yield exclusions
            if (exclusions.entries, exclusions.merged_version) != before:
                write_durably(self._path, exclusions.encode(), self._path.with_name("incoming"))
                self._marker_path.touch(mode=0o600)

    def add_entries(self, entries: Iterable[Exclusion]) -> None:
        """Add `entries`. If the list has them all, no lock is taken and nothing is written."""
        existing = self.load().entries
        if missing := [entry for entry in entries if entry.id not in existing]:
            with self.edit() as exclusions:
                for entry in missing:
                    exclusions.add(entry)

    def merge_from(self, data_directory: Path, version: str = "") -> int:
        """Add the entries of another copy of this node's data directory, and return their count."""
        if (other := read_exclusion_file(data_directory / EXCLUSION_FILE_NAME)) is None:
            raise InputError(f"{data_directory} holds no {EXCLUSION_FILE_NAME}")
        with self.edit(may_be_lost=True) as exclusions:
            if exclusions.entries and exclusions.key != other.key:
                raise InputError(f"the exclusion list in {data_directory} is of another node")
            exclusions.key = other.key
            exclusions.merged_version = version or exclusions.merged_version
            return sum(map(exclusions.add, other.entries.values()))

    def merge_replaced_directories(self) -> None:
        """Keep a restore from shortening the list: it moves the newer directory to `<name>.old`.

        Where that exists already, `mv` moves the directory into it.
        """
        directory = self._path.parent
        replaced = directory.with_name(f"{directory.name}.old")
        with suppress(InputError, OSError):
            candidates = replaced, replaced / directory.name
            sources = [source for source in candidates if exists(source / EXCLUSION_FILE_NAME)]
            content = b"".join((source / EXCLUSION_FILE_NAME).read_bytes() for source in sources)
            version = hashlib.sha256(content).hexdigest()
            if sources and version != self.load().merged_version:
                for source in sources:
                    self.merge_from(source, version if source is sources[-1] else "")

    def list_problems(self) -> list[str]:
        try:
            self.load()
        except OSError as error:
            return [f"nothing is stored or answered: {error.strerror}"]
        return []

    def _is_expected(self) -> bool:
        return exists(self._marker_path)

    def _read(self) -> ExclusionList:
        is_expected = self._is_expected()  # first, since the list is written before its marker
        if (exclusions := read_exclusion_file(self._path)) is None and is_expected:
            raise UnreadableListError("missing")
        return exclusions or ExclusionList(self._create_key())


class UnreadableListError(OSError):
    """An OSError, so that every interface refuses the request as it does for a failing disk."""

    def __init__(self, state: str) -> None:
        advice = "run `dicomnode exclude merge FOLDER` on a backup"
        super().__init__(errno.EIO, f"{EXCLUSION_FILE_NAME} is {state}: {advice}")


def read_exclusion_file(path: Path) -> ExclusionList | None:
    """Return None if `path` does not exist. A corrupt list fails closed: UnreadableListError."""
    try:
        content = msgspec.json.decode(path.read_bytes(), type=_ExclusionFile)
    except FileNotFoundError, NotADirectoryError:
        return None
    except msgspec.DecodeError as error:
        raise UnreadableListError("corrupt") from error
    return ExclusionList(content.key, content.entries, content.merged_version)
