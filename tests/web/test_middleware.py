"""Authentication, roles, auditing, and what an anonymous client can see."""

import re

import pytest

from dicomnode.node import Node
from dicomnode.settings import load_settings
from dicomnode.web.authentication import TokenAuthenticator
from tests.web.objects import build_instance_path, create_capture, post_instances
from tests.web.servers import READER_TOKEN, TOKEN, require_json

PUBLIC_ROUTES = {("GET", "/health"), ("GET", "/metrics"), ("POST", "/api/session")}


@pytest.fixture(scope="module")
def routes(http):
    """Every protected route, as its method and a path that matches it."""
    paths = require_json(http.get("/openapi.json"))["paths"]
    all_routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    assert all_routes > PUBLIC_ROUTES and len(all_routes) > 40
    return sorted(
        (method, re.sub(r"{\w+}", "1", path)) for method, path in all_routes - PUBLIC_ROUTES
    )


def collect_statuses(client, routes, **headers):
    return {client.request(*route, headers=headers).status_code for route in routes}


def sign_in(client, token):
    return client.post("/api/session", json={"token": token})


@pytest.mark.parametrize("authorization", ["", "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}"])
def test_every_protected_route_requires_a_token(anonymous_client, routes, authorization):
    assert collect_statuses(anonymous_client, routes, Authorization=authorization) == {401}


@pytest.mark.parametrize(
    "path",
    [
        f"/api/studies?token={TOKEN}",
        "/api/studies/",
        "/%61pi/studies",
        "/%2Fapi/studies",
        "/API/studies",
        "/health/%2E%2E/api/studies",
        "/%2E%2E/app.py",
        "/ohif/",
    ],
)
def test_no_other_spelling_of_a_path_bypasses_authentication(anonymous_client, path):
    assert anonymous_client.get(path).status_code in (401, 404)


def test_a_browser_signs_in_and_out(anonymous_client):
    assert sign_in(anonymous_client, "a guess").status_code == 401
    response = sign_in(anonymous_client, f" {READER_TOKEN}\n")
    assert require_json(response) == {"name": "reading-room", "role": "reader"}
    cookie, *flags = response.headers["Set-Cookie"].split("; ")
    assert {"HttpOnly", "SameSite=strict"} <= set(flags)
    assert READER_TOKEN not in cookie
    assert anonymous_client.get("/dicom-web/studies").status_code == 200
    assert anonymous_client.delete("/api/session").status_code == 204
    assert anonymous_client.get("/dicom-web/studies", headers={"Cookie": cookie}).status_code == 401


def test_a_link_expires(tmp_path):
    (tmp_path / "dicomnode.toml").write_text("[web]\nsession_hours = 1")
    now = [1e9]
    with Node(load_settings(tmp_path / "dicomnode.toml")) as node:
        authenticator = TokenAuthenticator(node.settings.web, node.store, lambda: now[0])
        ticket = authenticator.create_ticket()
        assert authenticator.verify_token(ticket) is None
        assert (
            authenticator.verify_ticket(f"9{ticket}") is authenticator.verify_ticket("x.y") is None
        )
        now[0] += 3599
        assert authenticator.verify_ticket(ticket)
        now[0] += 1
        assert authenticator.verify_ticket(ticket) is None


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},  # another port of this host, which gets the cookie
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1"},
        {"Origin": "null"},
    ],
)
def test_another_site_cannot_use_a_signed_in_browser(node, anonymous_client, routes, headers):
    sign_in(anonymous_client, TOKEN)
    all_routes = [*routes, ("POST", "/api/session"), ("OPTIONS", "/dicom-web/studies")]
    assert collect_statuses(anonymous_client, all_routes, **headers) == {403}
    assert anonymous_client.get("/", headers=headers).status_code == 200  # a link to the console
    assert anonymous_client.get("/api/studies", headers={"Origin": node.url}).status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("elsewhere.example", 400),
        ("127.0.0.1.elsewhere.example", 400),
        ("localhost.elsewhere.example:8080", 400),
        ("localhost:8080", 200),
        ("[::1]:8080", 200),
        ("Similar.Example.org.", 200),
    ],
)
def test_an_unknown_host_header_is_refused(http, host, status):
    assert collect_statuses(http, [("GET", "/"), ("GET", "/api/studies")], Host=host) == {status}


def test_headers_forbid_caching_and_inline_scripts(http):
    for path in ("/", "/dicom-web/studies", "/api/nothing"):
        headers = http.get(path).headers
        assert headers["Cache-Control"] == "no-store"
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert headers["Content-Security-Policy"].startswith("default-src 'self';")
        assert "Access-Control-Allow-Origin" not in headers


def test_a_reader_may_view_and_mark_but_not_administer(reader, lesions):
    assert reader.get("/api/similar", params={"to": lesions[0].query_uid}).status_code == 200
    assert collect_statuses(reader, [("GET", "/api/admin"), ("POST", "/api/admin/retry")]) == {403}
    label = {"study": lesions[0].study.uid, "text": "Hamartoma"}
    assert reader.put("/api/label", json=label).status_code == 403
    assert post_instances(reader, lesions[0].datasets[-1])[0] == 200
    status, reply = post_instances(reader, image := create_capture())
    assert (status, reply.FailedSOPSequence[0].FailureReason) == (403, 0x0124)
    assert reader.get(build_instance_path(image)).status_code == 404


def test_store_query_view_and_retrieve_are_audited(node, http, reader):
    image = create_capture(PatientID="P-7731")
    post_instances(http, image)
    reader.get("/dicom-web/studies", params={"PatientID": "P-7731"})
    for part in ("/frames/1", "/frames/1", "/metadata", "/rendered", ""):
        assert reader.get(build_instance_path(image) + part).status_code == 200
    lines = [line for line in node.read_audit_log() if image.StudyInstanceUID in str(line)]
    assert [(line["who"], line["action"]) for line in lines] == [
        ("web:administrator@127.0.0.1", "store"),
        *(("web:reading-room@127.0.0.1", action) for action in ("query", "view", "retrieve")),
    ]


def test_refusals_are_audited(node, reader, anonymous_client):
    assert reader.get("/api/admin").status_code == 403
    wrong = {"Authorization": "Bearer a-wrong-token"}
    assert anonymous_client.get("/api/studies", headers=wrong).status_code == 401
    refused = {
        (line["who"], line["cause"]) for line in node.read_audit_log() if line["action"] == "refuse"
    }
    assert refused >= {
        ("web:reading-room@127.0.0.1", "that needs the administrator role"),
        ("web:@127.0.0.1", "a wrong token"),
    }


def test_logs_and_monitoring_hold_no_token_or_patient_data(node, http, anonymous_client):
    name, number, guess = "Quillfeather", "P-90210", "a-mistyped-token"
    image = create_capture(PatientName=name, PatientID=number)
    post_instances(http, image, name.encode() * 50)
    post_instances(http, image, study="1.2.3")
    http.get("/dicom-web/studies", params={"PatientName": name, "StudyDate": number})
    http.get(f"/api/studies/{name}", params={"token": TOKEN})
    sign_in(anonymous_client, guess)
    sign_in(anonymous_client, TOKEN)
    assert [line["action"] for line in node.read_audit_log()][-2:] == ["sign-in refused", "sign-in"]
    output = (
        node.log.read_text() + str(node.read_audit_log()) + anonymous_client.get("/metrics").text
    )
    for secret in (name, number, guess, TOKEN, READER_TOKEN, *anonymous_client.cookies.values()):
        assert secret not in output


def test_health_and_metrics_need_no_token(node, anonymous_client):
    assert require_json(anonymous_client.get("/health")).keys() == {
        "status",
        "causes",
        "oldest_job_seconds",
        "last_arrival",
        "peers",
    }
    assert anonymous_client.head("/health").status_code == 200
    anonymous_client.get("/api/studies")
    lines = anonymous_client.get("/metrics").text.splitlines()
    samples = dict(line.split(" ") for line in lines if not line.startswith("#"))
    assert all(re.fullmatch(r'dicomnode_\w+({code="\d+"})?', name) for name in samples)
    assert int(samples['dicomnode_http_responses_total{code="401"}']) >= 1
    assert int(samples["dicomnode_instances"]) == node.get_status()["instances"]


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("GET", "/api/nothing", None, 404),
        ("DELETE", "/dicom-web/studies/1.2.3", None, 405),
        ("GET", "/api/similar?to=1.2.3", None, 404),
        ("GET", "/api/similar?to=1.2.3&count=many", None, 400),
        ("POST", "/api/grow", b"{", 400),
        ("POST", "/api/grow", b'{"to": "1.2.3", "points": [[0, 0, NaN]]}', 400),
        ("POST", "/api/grow", b'{"to": "1.2.3", "points": [[0, 0, 0]]}', 404),
        pytest.param("POST", "/api/session", b" " * 70_000, 413, id="too long"),
    ],
)
def test_an_error_is_one_plain_line(http, method, path, content, status):
    content_type = {"Content-Type": "application/json"}
    response = http.request(method, path, content=content, headers=content_type)
    assert response.status_code == status
    assert re.fullmatch(r".{5,200}", response.json()["detail"])
