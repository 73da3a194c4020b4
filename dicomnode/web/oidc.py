"""The node as an OpenID Connect relying party: authorization code flow with PKCE, by Authlib."""

import hashlib
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client.errors import InvalidIDTokenError, MismatchingIssuerError
from authlib.integrations.starlette_client import StarletteIntegration, StarletteOAuth2App

from dicomnode.settings.sections import DIRECTORY_USER_PREFIX, OidcSettings, Role
from dicomnode.util.errors import PeerError
from dicomnode.web.authentication import Caller
from retrieval.errors import InputError

TIMEOUT_SECONDS = 5  # for each request to the provider

_MAX_USERNAME_LENGTH = 100
_ORIGINAL_CLAIMS = ("iss", "sub", "aud", "auth_time", "nonce")  # OpenID Connect Core 12.2
_TRANSIENT_ERRORS = ("server_error", "temporarily_unavailable")  # RFC 6749 4.1.2.1


class ProviderUnavailableError(PeerError):
    """The provider gave no usable response, so nothing is known about the user."""


class LoginRefusedError(InputError):
    """The provider's response does not admit the user. `name` is empty if it identifies nobody."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class AuthorizationRequest:
    state: str
    nonce: str
    code_verifier: str
    redirect_uri: str


@dataclass
class OidcGrant:
    """What the node needs to ask the provider about a user again."""

    access_token: str
    refresh_token: str  # empty if the provider issued none
    original_claims: dict[str, Any]  # of the first ID token


class IdentityProvider:
    """Each operation reads the discovery document anew, and so notices an outage or a new key."""

    def __init__(self, settings: OidcSettings, tls_context: ssl.SSLContext) -> None:
        self.settings = settings
        self._tls_context = tls_context

    async def start_login(
        self, redirect_uri: str, max_age_seconds: int, force_prompt: bool
    ) -> tuple[str, AuthorizationRequest]:
        """Return the URL to send the browser to, and what `finish_login` needs."""
        prompt = {"prompt": "login"} if force_prompt else {}
        with self._translate_errors():
            created = await self._create_client().create_authorization_url(
                redirect_uri, max_age=max_age_seconds, **prompt
            )
        return created.pop("url"), AuthorizationRequest(**created, redirect_uri=redirect_uri)

    async def finish_login(
        self, request: AuthorizationRequest, code: str
    ) -> tuple[Caller, OidcGrant]:
        client = self._create_client()
        with self._translate_errors():
            token = await client.fetch_access_token(
                request.redirect_uri, code=code, code_verifier=request.code_verifier
            )
            id_claims = await client.parse_id_token(token, request.nonce)
            if id_claims is None:
                raise LoginRefusedError("the identity provider issued no ID token")
            first_claims = {key: id_claims[key] for key in _ORIGINAL_CLAIMS if key in id_claims}
            grant = OidcGrant(token["access_token"], token.get("refresh_token", ""), first_claims)
            claims = await self._complete_claims(client, grant, id_claims)
        name = _build_name(id_claims["iss"], id_claims["sub"], claims.get(self.settings.name_claim))
        return Caller(name, self._require_role(claims, name)), grant

    async def fetch_role(self, grant: OidcGrant) -> Role:
        """Return the role that the user's groups give now. Renews the tokens in `grant`."""
        client, id_claims = self._create_client(), None
        with self._translate_errors():
            if grant.refresh_token:
                token = await client.fetch_access_token(
                    grant_type="refresh_token", refresh_token=grant.refresh_token
                )
                grant.access_token = token["access_token"]
                grant.refresh_token = token.get("refresh_token") or grant.refresh_token
                id_claims = await client.parse_refreshed_id_token(token, grant.original_claims)
            return self._require_role(await self._complete_claims(client, grant, id_claims or {}))

    def _create_client(self) -> StarletteOAuth2App:
        settings = self.settings
        return StarletteOAuth2App(
            StarletteIntegration("oidc"),
            client_id=settings.client_id,
            client_secret=settings.client_secret and settings.client_secret.get_secret_value(),
            issuer=settings.issuer,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(("openid", *settings.scopes))),
                "code_challenge_method": "S256",
                "timeout": TIMEOUT_SECONDS,
                "verify": self._tls_context,
            },
        )

    async def _complete_claims(
        self, client: StarletteOAuth2App, grant: OidcGrant, id_claims: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """A provider may give claims in the ID token, or by UserInfo (OpenID Connect Core 5.4)."""
        is_complete = {self.settings.groups_claim, self.settings.name_claim} <= id_claims.keys()
        if is_complete or "userinfo_endpoint" not in await client.load_server_metadata():
            return id_claims
        token = {"access_token": grant.access_token, "userinfo": grant.original_claims}
        return {**await client.userinfo(token=token), **id_claims}

    def _require_role(self, claims: Mapping[str, Any], name: str = "") -> Role:
        groups = claims.get(self.settings.groups_claim, [])
        groups = groups if isinstance(groups, list) else [groups]
        roles = {role for group, role in self.settings.roles.items() if group in groups}
        if not roles:
            detail = "" if groups else f"; the claim {self.settings.groups_claim!r} is empty"
            raise LoginRefusedError(f"the account is in no group that has a role{detail}", name)
        return "administrator" if "administrator" in roles else "reader"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """The messages are the node's own, since a provider's description may quote a token."""
        provider = f"the identity provider at {self.settings.issuer}"
        try:
            yield
        except LoginRefusedError:
            raise
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            is_refusal = status in (400, 401, 403) and "Authorization" in error.request.headers
            error_type = LoginRefusedError if is_refusal else ProviderUnavailableError
            raise error_type(f"{provider} responded with HTTP status {status}") from None
        except httpx2.HTTPError as error:
            detail = str(error) if isinstance(error, httpx2.ConnectError) else ""
            message = f"{provider} cannot be reached ({detail or type(error).__name__})"
            raise ProviderUnavailableError(message) from None
        except MismatchingIssuerError:
            message = f"{provider} reports another issuer URL: correct web.oidc.issuer"
            raise ProviderUnavailableError(message) from None
        except InvalidIDTokenError as error:
            detail = error.description or error.error
            raise LoginRefusedError(f"the ID token is not valid ({detail})") from None
        except AuthlibBaseError as error:
            raise build_provider_error(error.error) from None
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            message = f"{provider} sent a malformed response ({type(error).__name__})"
            raise ProviderUnavailableError(message) from None


def build_provider_error(code: object) -> LoginRefusedError | ProviderUnavailableError:
    """Return the exception for an OAuth 2.0 `error` code."""
    shown_code = code if re.fullmatch(r"[a-z_]{1,40}", str(code)) else "unknown error"
    if code in _TRANSIENT_ERRORS:
        return ProviderUnavailableError(f"the identity provider failed ({shown_code})")
    return LoginRefusedError(f"the identity provider refused the request ({shown_code})")


def _build_name(issuer: str, subject: str, username: object) -> str:
    """Only `iss` and `sub` together identify a person (OpenID Connect Core 5.7)."""
    printable = "".join(filter(str.isprintable, str(username or subject)))
    digest = hashlib.sha256(f"{issuer} {subject}".encode(errors="backslashreplace")).hexdigest()
    return f"{DIRECTORY_USER_PREFIX}{printable[:_MAX_USERNAME_LENGTH]}#{digest[:12]}"
