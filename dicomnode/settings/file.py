"""The settings file: its root model, the checks that span sections, and its loader."""

import stat
import tomllib
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import ValidationError, model_validator
from pydantic_core import ErrorDetails

from dicomnode.settings import sections
from dicomnode.settings.sections import AeTitle, Peer, RelativePath, Rule, Section, is_loopback
from retrieval.errors import InputError
from retrieval.paths import exists

DEFAULT_SETTINGS_PATH = Path("dicomnode.toml")
MAX_SETTINGS_BYTES = 1 << 20


class Settings(Section):
    data: RelativePath = Path("dicomnode-data")
    dicom: sections.DicomSettings = sections.DicomSettings()
    index: sections.IndexSettings = sections.IndexSettings()
    detection: sections.DetectionSettings = sections.DetectionSettings()
    web: sections.WebSettings = sections.WebSettings()
    hl7: sections.Hl7Settings = sections.Hl7Settings()
    reports: sections.ReportSettings = sections.ReportSettings()
    peers: dict[AeTitle, Peer] = {}  # noqa: RUF012 (pydantic copies it)
    rules: tuple[Rule, ...] = ()
    fetch: sections.FetchSettings = sections.FetchSettings()
    disk: sections.DiskSettings = sections.DiskSettings()
    backfill: sections.BackfillSettings = sections.BackfillSettings()
    worklists: tuple[sections.WorklistSettings, ...] = ()

    def list_fetch_sources(self, sender: str) -> list[str]:
        """Return the peers to try, in order, for the images of a mark that `sender` sent."""
        if (ae_titles := self.fetch.from_peers) is None:
            ae_titles = (sender, *(rule.send_to for rule in self.rules))
        return list(filter(self._has_port, dict.fromkeys(ae_titles)))

    def list_archives(self) -> set[str]:
        """Return the peers that answers are sent to or that images are fetched from."""
        return {
            *(rule.send_to for rule in self.rules),
            *self.list_fetch_sources(""),
            *(worklist.fetch_from for worklist in self.worklists),
            *filter(None, [self.disk.source]),
        }

    def _has_port(self, ae_title: str) -> bool:
        return ae_title in self.peers and bool(self.peers[ae_title].port)

    @model_validator(mode="after")
    def _check_peers(self) -> Self:
        for number, rule in enumerate(self.rules, start=1):
            peer = self.peers.get(rule.send_to)
            if not (peer and (peer.port or peer.url)):
                raise ValueError(
                    f"rule {number} sends to {rule.send_to!r}: "
                    f"list it as [peers.{rule.send_to}], with a port or a url"
                )
            if rule.method and rule.method not in self.index.methods:
                raise ValueError(f"rule {number}: {rule.method!r} is not among [index] methods")
        called = [("fetch.from_peers", ae_title) for ae_title in self.fetch.from_peers or ()]
        for number, worklist in enumerate(self.worklists, start=1):
            called += ((f"worklist {number}", t) for t in (worklist.peer, worklist.fetch_from))
        for setting, ae_title in (*called, ("disk.source", self.disk.source or "")):
            if ae_title and not self._has_port(ae_title):
                raise ValueError(f"{setting}: list [peers.{ae_title}], with a port")
        for setting, host in (("dicom.host", self.dicom.host), ("hl7.host", self.hl7.host)):
            if host and not self.peers and not is_loopback(host):
                raise ValueError(
                    f"{setting} is {host!r}, but with no [peers] listed the node accepts "
                    "any caller and listens on loopback only: list the peers that may connect"
                )
        if self.hl7.tls_port is not None and not self.dicom.tls:
            raise ValueError("hl7.tls_port needs the certificates of [dicom.tls]")
        return self


def load_settings(path: Path | None = None) -> Settings:
    """Read `path`; by default `./dicomnode.toml`, if it exists. Raises InputError if invalid."""
    if path is None and not exists(DEFAULT_SETTINGS_PATH):
        return Settings()
    path = path or DEFAULT_SETTINGS_PATH
    context = {"directory": path.absolute().parent}
    try:
        return Settings.model_validate(_read_toml(path), context=context)
    except ValidationError as error:
        raise InputError(f"{path}: {'; '.join(map(_format_error, error.errors()[:5]))}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size <= MAX_SETTINGS_BYTES:
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the settings file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    raise InputError(f"{path} is over 1 MiB, too large for a settings file")


def list_exposed_secrets(settings: Settings, path: Path | None) -> list[Path]:
    """Return the world-readable files that contain a token, password or key."""
    web, peers = settings.web, settings.peers.values()
    files = [tls.key for tls in (settings.dicom.tls, web.tls) if tls]
    if web.token or web.tokens or any(peer.password or peer.token for peer in peers):
        files.append(path or DEFAULT_SETTINGS_PATH)
    return [f for f in dict.fromkeys(files) if exists(f) and f.stat().st_mode & stat.S_IROTH]


def iterate_setting_names(section: type[Section] = Settings, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every section and key, leaving out the names that users choose."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in _iterate_sections(field.annotation):
            yield from iterate_setting_names(inner, f"{prefix}{name}.")


def _iterate_sections(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _iterate_sections(argument)


def _format_error(error: ErrorDetails) -> str:
    """Name the key and the cause. The value is left out, since it may be a secret."""
    parts = [str(p + 1) if isinstance(p, int) else p for p in error["loc"] if p != "[key]"]
    key = ".".join(parts)
    if error["type"] == "extra_forbidden":
        return f"unknown setting {key!r}; did you mean {_find_closest_name(parts)!r}?"
    if error["type"] in ("dict_type", "model_type"):
        return f"{key}: it should be a section, headed [{key}]"
    if error["type"] == "tuple_type" and isinstance(error["input"], dict):
        return f"{key}: head each one with [[{key}]], in double brackets"
    message = error["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
    return f"{key}: {message}" if key else message


def _find_closest_name(parts: list[str]) -> str:
    """Prefer a similar name in the same section, then the same name in another."""

    def compute_similarity(name: str) -> float:
        *parents, last = name.split(".")
        is_same_section = parents[:1] == parts[:-1][:1]
        return SequenceMatcher(None, last, parts[-1].lower()).ratio() + 0.3 * is_same_section

    return max(iterate_setting_names(), key=compute_similarity)
