"""Sessions, and directory login against a real OpenID provider, by HTTP."""

import json
import logging
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from dicomnode.maintenance.backup import create_backup
from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.storage.web_sessions import WEB_SESSIONS
from dicomnode.web import app, login, sessions
from dicomnode.web.server import WebServer
from retrieval.errors import InputError
from tests.ports import find_free_port
from tests.web.oidc_provider import (
    ACCOUNTS,
    ADMINISTRATOR,
    CLIENT_SECRET,
    READER,
    SAME_NAME_READER,
    USER_WITHOUT_ROLE,
    OidcProvider,
)
from tests.web.servers import READER_TOKEN, TOKEN, WEB_SETTINGS, WebNode, require_json

RECHECK_SECONDS, OUTAGE_SECONDS, SESSION_SECONDS = 300, 3600, 12 * 3600  # the defaults


@pytest.fixture(scope="module")
def web_port():
    return find_free_port()


@pytest.fixture(scope="module")
def running_provider(tmp_path_factory, web_port):
    with OidcProvider(tmp_path_factory.mktemp("provider")) as provider:
        provider.start(f"http://127.0.0.1:{web_port}")
        yield provider


@pytest.fixture
def provider(running_provider):
    running_provider.set_state()
    return running_provider


@pytest.fixture
def clock(monkeypatch):
    """The node's time for sessions, which a test advances."""
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr(app, "time", SimpleNamespace(time=lambda: clock.now))
    return clock


@pytest.fixture
def server(tmp_path, web_port, provider, clock, monkeypatch):
    """`server.run(web)` serves one data directory, in this process, for a `with` block."""
    monkeypatch.setattr(login, "_warm_workers", lambda node: None)
    server = WebNode(tmp_path)
    server.web_port = web_port

    @contextmanager
    def run(web=WEB_SETTINGS + provider.format_settings()):  # noqa: B008 (a string)
        server.config.write_text(f"[web]\nport = {web_port}\n{web}")
        with Node(load_settings(server.config)) as server.node, WebServer(server.node):
            yield

    server.run = run
    return server


@pytest.fixture
def client(server):
    with server.create_client() as client:
        yield client


def authorize(client, subject, **parameters):
    """Sign in at the provider, and return the callback URL that it redirects to."""
    response = client.get("/login", params=parameters)
    while response.next_request.url.path != "/login/callback":
        response = client.send(response.next_request)
        if response.status_code == 200:
            response = client.get(response.url, params={"account": subject})
    return response.next_request.url


def log_in(client, subject, **parameters):
    return client.get(authorize(client, subject, **parameters))


def get_role(client):
    return client.get("/api/session").json().get("role")


def sign_in(client, token):
    return require_json(client.post("/api/session", json={"token": token}))


def test_groups_give_roles_and_each_person_has_a_name_of_their_own(server):
    callers = {}
    with server.run():
        for subject in (READER, ADMINISTRATOR, SAME_NAME_READER) * 2:
            with server.create_client() as client:
                assert log_in(client, subject).headers["Location"] == "/"
                caller = require_json(client.get("/api/session"))
                assert callers.setdefault(subject, caller) == caller
                is_administrator = client.get("/api/admin").status_code == 200
                assert is_administrator == (subject == ADMINISTRATOR)
    assert [entry["role"] for entry in callers.values()] == ["reader", "administrator", "reader"]
    assert re.fullmatch(r"oidc:reader1#[0-9a-f]{12}", callers[READER]["name"])
    assert callers[READER]["name"] != callers[SAME_NAME_READER]["name"]

    def list_actors(actor):
        lines = json.loads(server.run_command("audit", "--who", actor, "--json").stdout)
        return {line["who"].removeprefix("web:").removesuffix("@127.0.0.1") for line in lines}

    names = {subject: caller["name"] for subject, caller in callers.items()}
    assert list_actors("admin@example.org") == {names[ADMINISTRATOR]}
    assert list_actors("reader1") == {names[READER], names[SAME_NAME_READER]}
    assert list_actors(names[READER]) == list_actors(names[READER][-12:]) == {names[READER]}


def test_a_user_in_no_mapped_group_is_refused_and_may_choose_another_account(server, client):
    with server.run():
        response = log_in(client, USER_WITHOUT_ROLE)
        assert response.status_code == 403 and "Your account has no access" in response.text
        assert get_role(client) is None
        assert "prompt=login" in client.get("/login").headers["Location"]
    [line] = server.read_audit_log()
    assert line["action"] == "sign-in refused" and line["who"].startswith("web:oidc:visitor#")


@pytest.mark.parametrize(
    ("state", "expected_cause"),
    [
        ({"id_token_claims": {"aud": "another-client"}}, "aud"),
        ({"id_token_claims": {"aud": ["dicomnode", "other"], "azp": "other"}}, "azp"),
        ({"id_token_claims": {"exp": 1_700_000_000}}, "expired"),
        ({"id_token_claims": {"iss": "https://other.example"}}, "iss"),
        ({"id_token_claims": {"nonce": "of another login"}}, "nonce"),
        ({"id_token_claims": {"sub": ADMINISTRATOR}}, "userinfo"),
        ({"signs_with_unknown_key": True}, "signature"),
    ],
)
def test_an_invalid_id_token_signs_nobody_in(server, client, provider, state, expected_cause):
    provider.set_state(**state)
    with server.run():
        response = log_in(client, READER)
        assert response.status_code == 403 and "Sign-in failed" in response.text
        assert get_role(client) is None
    assert expected_cause in server.read_audit_log()[-1]["cause"]


def test_a_callback_is_valid_once_and_in_its_own_browser(server, client):
    with server.run(), server.create_client() as other_client:
        query = httpx.URL(client.get("/login").headers["Location"]).params
        assert (query["response_type"], query["code_challenge_method"]) == ("code", "S256")
        assert query["max_age"] == str(SESSION_SECONDS)  # so that an expiry asks for credentials
        assert min(len(query[key]) for key in ("state", "nonce", "code_challenge")) >= 20
        callback_url = authorize(client, READER)
        assert other_client.get(callback_url).status_code == 400
        assert client.get(callback_url.copy_set_param("state", "x")).status_code == 400
        # The code belongs to another PKCE verifier than that of the first request's state.
        assert client.get(callback_url.copy_set_param("state", query["state"])).status_code == 403
        assert get_role(client) is get_role(other_client) is None

        first_url, second_url = (authorize(other_client, READER) for _ in range(2))  # two tabs
        for url in (second_url, first_url):
            assert [other_client.get(url).status_code for _ in range(2)] == [303, 400]
        assert "access_denied" in log_in(client, "").text  # cancelled at the provider
        for _ in range(10):
            client.get("/login")
        assert sum("-login-" in name for name in client.cookies) == 5


def test_a_login_returns_only_to_a_path_of_the_node(server, client):
    local_path = "/#/open?accession=A%2F1+2"
    foreign_paths = ["https://example.org/", "//example.org", "/\\example.org", "/\t/example.org"]
    with server.run():
        assert log_in(client, READER, next=local_path).headers["Location"] == local_path
        for path in [
            *foreign_paths,
            "javascript:alert(1)",
            "/a\r\nSet-Cookie: a",
            "/" + "a" * 5000,
        ]:
            assert log_in(client, READER, next=path).headers["Location"] == "/"


@pytest.mark.parametrize("issues_refresh_tokens", [True, False])
@pytest.mark.parametrize(
    ("account", "expected_role"),
    [
        (None, None),
        ({"groups": ["Staff"]}, None),
        ({}, None),
        ({"groups": ["Radiology"]}, "reader"),
    ],
    ids=["removed", "in another group", "in no group", "demoted"],
)
def test_a_change_in_the_directory_reaches_a_live_session(
    server, client, provider, clock, issues_refresh_tokens, account, expected_role
):
    provider.set_state(issues_refresh_tokens=issues_refresh_tokens)
    with server.run():
        log_in(client, ADMINISTRATOR)
        for _ in range(2):
            clock.now += RECHECK_SECONDS
            assert get_role(client) == "administrator"
        provider.set_state(accounts=ACCOUNTS | {ADMINISTRATOR: account})
        clock.now += RECHECK_SECONDS
        assert get_role(client) == expected_role
    assert (server.read_audit_log()[-1]["action"] == "session revoked") == (expected_role is None)
    provider.set_state()
    with server.run():
        assert get_role(client) == expected_role


def test_groups_may_come_in_the_id_token_alone(server, client, provider, clock):
    with server.run():
        for groups, expected_role in ((["PACS"], "administrator"), (["Staff"], None)):
            provider.set_state(accounts={READER: {}}, id_token_claims={"groups": groups})
            if expected_role:
                log_in(client, READER)
            clock.now += RECHECK_SECONDS
            assert get_role(client) == expected_role


def test_concurrent_requests_use_a_rotating_refresh_token_once(server, client, provider, clock):
    with server.run(), ThreadPoolExecutor(8) as pool:
        log_in(client, READER)
        initial_count = len(provider.list_token_responses())
        for recheck_count in (1, 2):
            clock.now += RECHECK_SECONDS
            assert set(pool.map(get_role, [client] * 16)) == {"reader"}
            assert len(provider.list_token_responses()) == initial_count + recheck_count


def test_a_session_outlasts_a_short_outage_and_not_a_long_one(server, client, provider, clock):
    with server.run():
        log_in(client, READER)
        for failure_status, seconds, expected_role in [
            (503, OUTAGE_SECONDS - RECHECK_SECONDS, "reader"),
            (None, RECHECK_SECONDS, "reader"),
            (503, OUTAGE_SECONDS - RECHECK_SECONDS, "reader"),
            (503, RECHECK_SECONDS, None),
        ]:
            provider.set_state(failure_status=failure_status)
            clock.now += seconds
            assert get_role(client) == expected_role


def test_without_a_provider_the_node_starts_and_tokens_work(server, client, provider):
    stopped_issuer = f"http://127.0.0.1:{find_free_port()}"
    renamed_issuer = provider.issuer + "/"
    for issuer, cause in ((stopped_issuer, "cannot be reached"), (renamed_issuer, "oidc.issuer")):
        with server.run(WEB_SETTINGS + provider.format_settings(issuer)):
            response = client.get("/login")
            assert response.status_code == 502 and cause in response.text
            assert sign_in(client, READER_TOKEN)["role"] == get_role(client) == "reader"
    with server.run():
        callback_url = authorize(client, READER)
        provider.set_state(failure_status=500)
        assert "Directory login is unavailable" in client.get(callback_url).text


def test_sessions_survive_a_restart_until_they_expire_or_are_signed_out(server, clock):
    with (
        server.create_client() as first,
        server.create_client() as second,
        server.create_client() as signed_out,
    ):
        with server.run():
            log_in(first, READER)
            sign_in(second, TOKEN)
            log_in(signed_out, READER)
            cookies = httpx.Cookies(signed_out.cookies)
            assert "prompt=" not in signed_out.get("/login").headers["Location"]
            assert signed_out.delete("/api/session").status_code == 204
            assert "prompt=login" in signed_out.get("/login").headers["Location"]
            signed_out.cookies = cookies
        for _ in range(2):
            with server.run():
                clock.now += (SESSION_SECONDS - 2) / 2
                assert list(map(get_role, (first, second))) == ["reader", "administrator"]
                assert get_role(signed_out) is None
        with server.run():
            assert first.get("/api/session").headers["Session-Expires-In"] in ("2", "3")
            clock.now += 3
            assert get_role(first) is get_role(second) is None
        with server.run():
            assert get_role(first) is None
            with server.node.store.read() as txn:
                assert WEB_SESSIONS.count(txn) == 0


@pytest.mark.parametrize(
    ("old", "new", "expected_roles"),
    [
        (READER_TOKEN, "another-token", [None, "administrator", "reader"]),
        ("tokens.reading-room", "#", [None, "administrator", "reader"]),
        (TOKEN, "another-token", ["reader", None, "reader"]),
        ('Radiology = "reader", ', "", ["reader", "administrator", None]),
        ("oidc.", "#", ["reader", "administrator", None]),
    ],
)
def test_a_changed_credential_ends_its_sessions_permanently(
    server, provider, old, new, expected_roles
):
    settings = WEB_SETTINGS + provider.format_settings()
    with (
        server.create_client() as first,
        server.create_client() as second,
        server.create_client() as third,
    ):
        with server.run():
            sign_in(first, READER_TOKEN)
            sign_in(second, TOKEN)
            log_in(third, READER)
        for web in (settings.replace(old, new), settings):
            with server.run(web):
                assert list(map(get_role, (first, second, third))) == expected_roles


def test_a_restored_backup_resumes_no_session(server, client, tmp_path):
    with server.run():
        sign_in(client, TOKEN)
        assert not create_backup(server.node.store, tmp_path / "backup").problems
    shutil.rmtree(tmp_path / "dicomnode-data")
    shutil.copytree(tmp_path / "backup", tmp_path / "dicomnode-data")
    with server.run():
        assert get_role(client) is None


def test_a_full_disk_blocks_no_sign_in_and_restores_no_session(server, client, monkeypatch):
    def refuse_write(**_):
        raise OSError(28, "No space left on device")

    with server.create_client() as other_client:
        with server.run():
            sign_in(client, TOKEN)
            cookies = httpx.Cookies(client.cookies)
            monkeypatch.setattr(server.node.store, "write", refuse_write)
            assert sign_in(other_client, READER_TOKEN)["role"] == get_role(other_client)
            assert client.delete("/api/session").status_code == 204
        client.cookies = cookies
        with server.run():
            assert get_role(client) is None


def test_the_oldest_session_of_a_caller_ends_at_the_limit(server, clock, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS_PER_CALLER", 2)
    with server.run(), server.create_client() as first, server.create_client() as second:
        sign_in(first, READER_TOKEN)
        sign_in(second, TOKEN)
        for expected_role in ("reader", None):
            clock.now += 1
            with server.create_client() as later:
                sign_in(later, READER_TOKEN)
            assert (get_role(first), get_role(second)) == (expected_role, "administrator")


def test_no_secret_is_stored_or_logged(server, client, provider, clock, caplog):
    caplog.set_level(logging.INFO, logger="dicomnode")
    with server.run():
        callback_url = authorize(client, READER)
        client.get(callback_url)
        secrets = [CLIENT_SECRET, callback_url.params["code"], *client.cookies.jar]
        for state in ({}, {"failure_status": 500}, {"id_token_claims": {"aud": "other"}}):
            provider.set_state(**state)
            clock.now += RECHECK_SECONDS
            get_role(client)
        log_in(client, READER)
    secrets = [getattr(secret, "value", secret) for secret in secrets]
    for response in provider.list_token_responses()[-4:]:
        secrets += [response[key] for key in ("access_token", "refresh_token", "id_token")]
    files = [path for path in (server.directory / "dicomnode-data").rglob("*") if path.is_file()]
    written = b"".join(path.read_bytes() for path in files) + caplog.text.encode()
    assert b"oidc:reader1" in written and "HTTP status 500" in caplog.text
    assert [secret for secret in secrets if secret.encode() in written] == []


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("http://localhost", "http://login.example.org", "give an https URL"),
        ('"\noidc.client_id', '/.well-known/x"\noidc.client_id', "give the issuer alone"),
        ('Radiology = "reader", PACS = "administrator"', "", "web.oidc.roles"),
        ('"administrator" }', '"owner" }', "web.oidc.roles.PACS"),
        ("tokens.reading-room", 'tokens."oidc:reader1#0"', "must not start with 'oidc:'"),
        ("oidc.client_id", 'oidc.trusted = "missing.pem"\noidc.client_id', "web.oidc.trusted"),
    ],
)
def test_invalid_settings_are_refused_by_name(server, provider, old, new, expected_message):
    web = (WEB_SETTINGS + provider.format_settings()).replace(old, new)
    with pytest.raises(InputError, match=expected_message) as raised, server.run(web):
        pass
    assert CLIENT_SECRET not in str(raised.value)
