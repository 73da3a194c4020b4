"""The sections of the settings file, and the validation of each."""

import os
import re
from dataclasses import dataclass
from datetime import date, datetime, time
from difflib import get_close_matches
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from retrieval.errors import InputError

MAX_CARDS = 100  # in one answer that is sent
MIN_PUBLIC_TOKEN_LENGTH = 16  # characters, where other machines could try to guess it
DIRECTORY_USER_PREFIX = "oidc:"  # of a directory user's name, and so of no token's
_LOWER_CASE = BeforeValidator(lambda value: str(value).lower())


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would read `budget_gb = true` as 1."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and annotation is not bool:
            raise ValueError("true or false is not a valid value for this setting")
        return value


def _validate_path(value: object) -> object:
    if isinstance(value, str) and not (value.strip() and "\0" not in value):
        raise ValueError("a path must not be empty, or hold a NUL")
    return value


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    try:
        return directory / path.expanduser()
    except RuntimeError:
        raise ValueError(f"there is no home directory {path.parts[0]}") from None


def _validate_host(host: str) -> str:
    if not re.fullmatch(r"[\w.-]+", host := host.strip()):
        try:
            ip_address(host)
        except ValueError:
            raise ValueError("give a host name or an IP address alone, without a port") from None
    return host


def _validate_ae_title(ae_title: str) -> str:
    ae_title = ae_title.strip()
    if not re.fullmatch(r"[ -~]{1,16}", ae_title) or "\\" in ae_title:
        raise ValueError("an AE title has 1 to 16 ASCII characters and no backslash")
    return ae_title


RelativePath = Annotated[Path, BeforeValidator(_validate_path), AfterValidator(_resolve_path)]
Host = Annotated[str, AfterValidator(_validate_host)]
AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
Port = Annotated[int, Field(ge=0, le=65535)]  # 0 lets the system pick one
PeerPermission = Annotated[Literal["store", "query", "retrieve", "reports"], _LOWER_CASE]
RetrieveMethod = Annotated[
    Literal["get", "move"], BeforeValidator(lambda v: str(v).lower().removeprefix("c-"))
]


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class DicomTlsSettings(Section):
    """DICOM TLS, with a certificate on both sides. The files are PEM."""

    certificate: RelativePath
    key: RelativePath
    trusted: RelativePath  # the authorities, or the peers' own certificates
    port: Port = 2762


class DicomSettings(Section):
    ae_title: AeTitle = "DICOMNODE"
    similar_ae_title: AeTitle = "SIMILAR"
    host: Host = "127.0.0.1"
    port: Port = 11112
    quiet_seconds: float = Field(5, ge=0, le=3600)
    timeout_seconds: float = Field(60, gt=0, le=86400)  # for a silent peer, in either direction
    max_associations: int = Field(64, ge=1, le=512)
    max_object_mb: int = Field(2048, ge=1)
    max_requests_per_minute: int = Field(30_000, ge=1)  # from one address; C-STOREs are not counted
    tls: DicomTlsSettings | None = None

    @model_validator(mode="after")
    def _check_distinct_ae_titles(self) -> Self:
        if self.ae_title == self.similar_ae_title:
            raise ValueError("ae_title and similar_ae_title must differ")
        return self


def _validate_charset(name: str) -> str:
    if name:
        from dicomnode.reports.hl7_segments import find_codec

        find_codec(name)  # its InputError is a ValueError
    return name


Charset = Annotated[str, AfterValidator(_validate_charset)]


class Hl7Settings(Section):
    """The MLLP listener. It is off unless a port is set."""

    host: Host | None = None  # default: `dicom.host`
    port: Port | None = None
    tls_port: Port | None = None  # with the certificates of `dicom.tls`
    charset: Charset = ""  # of a message with no MSH-18; default: UTF-8, or else Windows-1252


class ReportSettings(Section):
    vocabulary: RelativePath | None = None  # a TOML file that extends the shipped vocabulary

    @field_validator("vocabulary")
    @classmethod
    def _validate_vocabulary(cls, path: Path | None) -> Path | None:
        if path:
            from dicomnode.reports.vocabulary import load_vocabulary

            load_vocabulary(path)  # its InputError is a ValueError
        return path


class Peer(Section):
    host: Host = "127.0.0.1"
    port: Port | None = None
    may: tuple[PeerPermission, ...] = ("store", "query", "retrieve")
    tls: bool = False  # it is called with TLS, and accepted only on the TLS port
    fetch_by: RetrieveMethod | None = None  # default: C-GET, and C-MOVE where that is refused
    catch_up: bool = True  # false for a PACS that queues what it cannot forward
    charset: Charset = ""  # of its HL7 messages, in place of `hl7.charset`
    url: str | None = None  # its DICOMweb root; if given, answers go there by STOW-RS
    user: str | None = None  # for HTTP Basic at `url`
    password: SecretStr | None = None  # of that user
    token: SecretStr | None = None  # for Authorization: Bearer at `url`, in place of a user
    trusted: RelativePath | None = None  # PEM authorities for an https `url`; else the system's

    @model_validator(mode="after")
    def _check_stow_settings(self) -> Self:
        if self.url is None:
            if self.user or self.password or self.token or self.trusted:
                raise ValueError("user, password, token and trusted are for STOW-RS: add a url")
            return self
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("url must be like https://pacs.example.org/dicom-web")
        if parts.username or parts.query or parts.fragment:
            raise ValueError("url takes no user and no query: give user and password, or token")
        if (self.user and self.token) or (self.password and not self.user):
            raise ValueError("give either user and password, or token")
        token = self.token.get_secret_value() if self.token else ""
        if not (token.isascii() and token.isprintable()) or token != token.strip():
            raise ValueError("token must be printable ASCII, with no space around it")
        return self


class IndexSettings(Section):
    methods: tuple[str, ...] = ("nodule", "comb", "size", "ehist", "d10", "hsm")
    workers: int = Field(min(os.process_cpu_count() or 1, 4), ge=1, le=256)

    @field_validator("methods")
    @classmethod
    def _validate_methods(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        from retrieval.table import get_method_entry

        if not names:
            raise ValueError("name at least one method")
        for name in names:
            get_method_entry(name)
        return tuple(dict.fromkeys(name.lower() for name in names))


class DiskSettings(Section):
    """Retention and the disk budget. By default the node deletes nothing that it was sent."""

    retention: Literal["all", "cases"] = "all"  # cases: after `keep_hours`, only crops stay
    budget_gb: float | None = Field(None, gt=0, allow_inf_nan=False)  # for received files
    source: AeTitle | None = None  # the peer that holds evicted images, and sends them again
    keep_hours: float = Field(24, ge=0, allow_inf_nan=False)  # after arrival or restoration

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.budget_gb and not self.source:
            raise ValueError("budget_gb needs `source`, the peer that evicted images come from")
        if self.retention == "cases" and not self.source:
            raise ValueError('retention = "cases" needs `source`, the peer that holds the images')
        return self


def _format_matching_key(value: object) -> object:
    """Format a TOML number, date or list as a C-FIND matching key."""
    if isinstance(value, list) and value:
        return "\\".join(str(_format_matching_key(element)) for element in value)
    if type(value) is date:
        return f"{value:%Y%m%d}"
    return str(value) if type(value) in (int, float) else value


class Rule(Section):
    """Answers arriving marks automatically. For each peer, the first matching rule applies."""

    # DICOM keywords, matched as in C-FIND against the object with the mark, or a PET-CT's PET.
    # SourceApplicationEntityTitle is its sender. By default, everything matches.
    when: dict[str, Annotated[str, BeforeValidator(_format_matching_key)]] = {}
    send_to: AeTitle  # one of the [peers], with a port or a url
    count: int = Field(5, ge=1, le=MAX_CARDS)  # hits, and so cards, in an answer
    method: str = ""  # for the cases that it applies to; empty picks the best
    min_closeness: float = Field(0.9, ge=0, le=1)  # 0 files every hit
    shadow: bool = False  # list each answer in `outbox`, and file nothing
    known_outcome: bool = False  # only lesions with a known outcome are hits
    max_lesions: int = Field(5, ge=1, le=100)  # answered for one report, largest first
    measurements: tuple[Literal["sr", "seg"], ...] = ()  # objects to file beside the cards

    @field_validator("measurements")
    @classmethod
    def _remove_repeats(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(kinds))

    @field_validator("when")
    @classmethod
    def _validate_when(cls, keys: dict[str, str]) -> dict[str, str]:
        from dicomnode.dicom.matching import build_matcher

        normalised = {_normalise_keyword(name): key for name, key in keys.items()}
        if len(normalised) < len(keys):
            raise ValueError("a keyword is given twice")
        build_matcher(normalised)  # its InputError is a ValueError
        return normalised

    @field_validator("method")
    @classmethod
    def _normalise_method(cls, name: str) -> str:
        return name.strip().lower()


class FetchSettings(Section):
    """Retrieval of the images of a mark that arrived without them, and of its patient's priors."""

    # Tried in order. By default: the mark's sender, and then the peers that rules send to.
    # An empty list turns fetching off.
    from_peers: tuple[AeTitle, ...] | None = None
    wait_seconds: float = Field(3, ge=0, le=86400)  # for the sender to forward them
    priors: int = Field(3, ge=0, le=20)  # how many of the latest earlier CTs of that region


def _normalise_keyword(name: str) -> str:
    """Return a DICOM keyword as the standard spells it."""
    from pydicom.datadict import dictionary_VR, keyword_dict

    keywords = {keyword.lower(): keyword for keyword in keyword_dict if keyword}
    keyword = keywords.get(name.strip().lower())
    if keyword is None:
        [nearest] = get_close_matches(name.lower()[:64], keywords, 1, cutoff=0)
        raise ValueError(f"{name!r} is not a DICOM keyword; did you mean {keywords[nearest]!r}?")
    if dictionary_VR(keyword)[:2] in ("SQ", "OB", "OD", "OF", "OL", "OV", "OW", "UN"):
        raise ValueError(f"{keyword} is a sequence or binary data, which a rule cannot match")
    return keyword


_TIME_PATTERN = r"(\d{1,2})(?:[:.h]?(\d\d)?) ?([ap]m)?"
_WINDOW_PATTERN = re.compile(rf"{_TIME_PATTERN} ?(?:-|–|to) ?{_TIME_PATTERN}")
_SATURDAY = 5


@dataclass(frozen=True)
class WorkingHours:
    """When work is allowed, in local time. With no window and no `weekends`, it always is."""

    windows: tuple[tuple[time, time], ...] = ()
    weekends: bool = False

    @classmethod
    def parse(cls, text: str) -> WorkingHours:
        """Parse `text` such as "19:00-06:00, weekends". Raises InputError if it is invalid."""
        parts = [" ".join(part.split()) for part in text.lower().split(",") if part.strip()]
        windows = [part for part in parts if part not in ("weekend", "weekends")]
        return cls(tuple(map(_parse_time_window, windows)), len(windows) < len(parts))

    def includes(self, local_time: datetime) -> bool:
        if self == WorkingHours() or (self.weekends and local_time.weekday() >= _SATURDAY):
            return True
        now = local_time.time()
        return any(a <= now < b if a < b else not b <= now < a for a, b in self.windows)


def _parse_time_window(text: str) -> tuple[time, time]:
    if not (match := _WINDOW_PATTERN.fullmatch(text)):
        raise InputError(f"{text!r} is not a span of hours, such as 19:00-06:00, or 'weekends'")
    if bool(match[3]) != bool(match[6]):
        raise InputError(f"{text!r} could be read in two ways: give am or pm at both ends")
    start, end = _parse_time(text, *match.groups("")[:3]), _parse_time(text, *match.groups("")[3:])
    if start == end:
        raise InputError(f"{text!r} starts and ends at the same time; for all day, give no hours")
    return start, end


def _parse_time(text: str, hours: str, minutes: str, meridiem: str) -> time:
    hour, minute = int(hours), int(minutes or 0)
    if minute > 59 or (hour, minute) > (24, 0) or (meridiem and not 1 <= hour <= 12):
        raise InputError(f"{text!r} contains an invalid time of day")
    return time(hour % 12 + 12 * (meridiem == "pm") if meridiem else hour % 24, minute)


def _validate_hours(text: str) -> str:
    WorkingHours.parse(text)
    return text


Hours = Annotated[str, AfterValidator(_validate_hours)]  # such as "19:00-06:00, weekends"


class DetectionSettings(Section):
    enabled: bool = True
    hours: Hours = ""


class BackfillSettings(Section):
    rate: float = Field(100, ge=0, allow_inf_nan=False)  # objects a second from a PACS; 0: no limit
    hours: Hours = ""
    backlog: int = Field(32, ge=1)  # queued jobs at which fetching pauses
    outage_minutes: float = Field(60, ge=0)  # how long a PACS that is down is waited for


Modality = Annotated[str, BeforeValidator(lambda v: str(v).strip().upper().replace("PET", "PT"))]


class WorklistSettings(Section):
    peer: AeTitle  # the Modality Worklist server
    fetch_from: AeTitle  # the archive that holds the earlier studies
    modalities: tuple[Modality, ...] = Field(("CT", "PT"), min_length=1)
    days_ahead: int = Field(1, ge=0, le=30)  # 0 is only today
    every_seconds: float = Field(300, gt=0, le=86400)
    answer: bool = True  # whether the rules are applied to the earlier studies


def _validate_token(token: SecretStr) -> SecretStr:
    text = token.get_secret_value()
    if not text or text != text.strip() or not text.isprintable():
        raise ValueError("a token must not be empty, or have a space at either end")
    return token


def _validate_host_name(name: str) -> str:
    if not name or any(character in name for character in "/:* "):
        raise ValueError("give a bare host name, such as similar.example.org")
    return name.lower().removesuffix(".")


def _validate_issuer(url: str) -> str:
    parts = urlsplit(url)
    schemes = ("https", "http") if is_loopback(parts.hostname or "") else ("https",)
    if not (parts.scheme in schemes and parts.hostname and parts.port != 0 and url.isprintable()):
        raise ValueError("give an https URL, such as https://login.example.org/realms/hospital")
    if parts.username or parts.query or parts.fragment or "/.well-known/" in parts.path:
        raise ValueError("give the issuer alone, with no user, query or /.well-known/ path")
    return url


Role = Annotated[Literal["reader", "administrator"], _LOWER_CASE]
HostName = Annotated[str, AfterValidator(_validate_host_name)]
Token = Annotated[SecretStr, AfterValidator(_validate_token)]


class NamedToken(Section):
    token: Token
    role: Role = "reader"


class HttpsSettings(Section):
    """The files are PEM, and the key is not encrypted."""

    certificate: RelativePath
    key: RelativePath


class OidcSettings(Section):
    """Directory login by OpenID Connect."""

    issuer: Annotated[str, AfterValidator(_validate_issuer)]
    client_id: str = Field(min_length=1)
    client_secret: SecretStr | None = None  # omitted for a public client
    roles: dict[str, Role] = Field(min_length=1)  # by group
    scopes: tuple[str, ...] = ("openid", "profile")
    groups_claim: str = Field("groups", min_length=1)
    name_claim: str = Field("preferred_username", min_length=1)
    recheck_seconds: float = Field(300, gt=0, le=86400)  # how long a confirmation is relied on
    outage_minutes: float = Field(60, ge=0, allow_inf_nan=False)  # the same, while it is down
    trusted: RelativePath | None = None  # PEM authorities for the provider; else the system's


class WebSettings(Section):
    host: Host = "127.0.0.1"
    port: Port = 8080
    token: Token | None = None  # an administrator's; generated if omitted
    tokens: dict[str, NamedToken] = {}
    names: tuple[HostName, ...] = ()  # that browsers use for it
    tls: HttpsSettings | None = None
    oidc: OidcSettings | None = None
    ohif: RelativePath | None = None  # the directory of a prebuilt OHIF, to serve under /ohif/
    session_hours: float = Field(12, gt=0, le=24 * 30)
    max_upload_mb: int = Field(8192, ge=1)  # in one request; `dicom.max_object_mb` also applies
    max_requests_per_minute: int = Field(30_000, ge=1)  # from one address

    @model_validator(mode="after")
    def _check_tokens(self) -> Self:
        listed = [self.token, *(named.token for named in self.tokens.values())]
        tokens = [token.get_secret_value() for token in listed if token]
        if len(set(tokens)) < len(tokens):
            raise ValueError("two tokens are the same, so the audit log could not tell them apart")
        if "administrator" in self.tokens:
            raise ValueError("the audit log calls `token` administrator: choose another name")
        if self.oidc and any(name.startswith(DIRECTORY_USER_PREFIX) for name in self.tokens):
            raise ValueError(f"a token's name must not start with {DIRECTORY_USER_PREFIX!r}")
        if not is_loopback(self.host) and any(len(t) < MIN_PUBLIC_TOKEN_LENGTH for t in tokens):
            minimum = f"{MIN_PUBLIC_TOKEN_LENGTH} characters or more"
            raise ValueError(f"a token needs {minimum} when the host is not loopback")
        return self
