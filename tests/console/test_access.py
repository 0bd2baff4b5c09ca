"""Listening, the Host, Origin and token checks, and the command."""

import os
import socket
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import parse_qs, urlsplit

import pytest
from assertions import assert_error_output, raises_error
from console.store_fixtures import add_incidents, create_incident, get_states

from vedette.console.access import AccessPolicy
from vedette.console.app import create_app
from vedette.console.server import TOKEN_VARIABLE, ConsoleServer
from vedette.errors import ErrorCode

TOKEN = "a-token-for-these-tests"
VERDICT_FIELDS = {"id": 1, "label": "benign"}


@pytest.mark.parametrize(
    ("host", "loopback_status", "exposed_status"),
    [
        ("localhost:9000", 200, 401),
        ("127.0.0.1:9000", 200, 401),
        ("[::1]:9000", 200, 401),
        ("192.0.2.7:9000", 403, 401),
        ("Console.example", 403, 401),
        ("rebound.invalid:9000", 403, 403),
        ("localhost.rebound.invalid", 403, 403),
        ("[", 403, 403),
    ],
)
def test_host_header_is_checked(store_path, host, loopback_status, exposed_status):
    policies = AccessPolicy(), AccessPolicy(TOKEN, frozenset(["console.example"]))
    clients = (create_app(store_path, policy).test_client() for policy in policies)
    statuses = [
        client.get("/", environ_overrides={"HTTP_HOST": host}).status_code for client in clients
    ]
    assert statuses == [loopback_status, exposed_status]


@pytest.mark.parametrize("origin", [None, "null", "http://other.invalid", "http://localhost:81"])
def test_verdict_from_another_origin_is_rejected(store_path, origin):
    add_incidents(store_path, [create_incident(1)])
    client = create_app(store_path, AccessPolicy()).test_client()
    headers = {"Origin": origin} if origin else {}
    assert client.post("/verdicts", data=VERDICT_FIELDS, headers=headers).status_code == 403
    assert get_states(store_path) == {}
    client.post("/verdicts", data=VERDICT_FIELDS, headers={"Origin": "http://localhost"})
    assert get_states(store_path) == {1: "benign"}


def test_token_is_exchanged_for_a_cookie(store_path):
    add_incidents(store_path, [create_incident(1)])
    client = create_app(store_path, AccessPolicy(TOKEN)).test_client()
    client.environ_base["HTTP_ORIGIN"] = "http://localhost"
    for url in ("/", "/?token=wrong", "/?token=é", "/incidents/1", "/hosts", "/unknown"):
        response = client.get(url)
        assert response.status_code == 401
        assert "name-1" not in response.text
        assert store_path.name not in response.text
    assert client.post("/verdicts", data=VERDICT_FIELDS).status_code == 401
    response = client.get("/", query_string={"token": TOKEN})
    assert (response.status_code, response.location) == (303, "/")
    assert "HttpOnly" in response.headers["Set-Cookie"]
    assert TOKEN not in response.headers["Set-Cookie"]
    assert client.post("/verdicts", data=VERDICT_FIELDS).status_code == 200


@pytest.mark.parametrize("url", ["/", "/unknown", "/?state=x", "/static/main.js"])
def test_every_response_has_a_strict_policy(client, url):
    with client.get(url) as response:
        policy = response.headers["Content-Security-Policy"]
    assert {"default-src 'none'", "frame-ancestors 'none'"} < set(policy.split("; "))
    assert "unsafe" not in policy


@pytest.mark.parametrize("options", [{"host": "0.0.0.0"}, {"server_names": ["console.example"]}])
def test_exposed_console_generates_a_token(store_path, options):
    with ConsoleServer(store_path, **options) as server:
        client = server.app.test_client()
        assert client.get("/").status_code == 401
        query = parse_qs(urlsplit(server.url).query)
        assert client.get("/", query_string=query, follow_redirects=True).status_code == 200


def test_invalid_server_options(store_path):
    with raises_error(ErrorCode.INVALID_OPTION, TOKEN_VARIABLE):
        ConsoleServer(store_path, token="short")
    with raises_error(ErrorCode.INVALID_OPTION, "--host"):
        ConsoleServer(store_path, host="a name")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with raises_error(ErrorCode.RESOURCE_BUSY, port):
            ConsoleServer(store_path, port=port)


def test_command_does_not_create_a_missing_store(cli, tmp_path):
    output = cli("console", tmp_path / "missing.db", "--port", 0, status=2)
    assert_error_output(output.err, ErrorCode.FILE_NOT_FOUND, "missing.db")
    assert list(tmp_path.iterdir()) == []


def test_command_serves_on_loopback_without_heavy_imports(store_path):
    command = [sys.executable, "-X", "importtime", "-m", "vedette", "console", store_path]
    environment = os.environ | {TOKEN_VARIABLE: ""}
    with (
        (store_path.parent / "stderr").open("w+") as stderr,
        subprocess.Popen(
            [*command, "--port", "0"], stdout=subprocess.PIPE, stderr=stderr, env=environment
        ) as process,
    ):
        try:
            url = urlsplit(process.stdout.readline().decode().strip())
            assert url.hostname == "127.0.0.1"
            connection = HTTPConnection(url.netloc, timeout=30)
            connection.request("GET", "/")
            assert connection.getresponse().status == 200
            connection.close()
        finally:
            process.terminate()
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
        stderr.seek(0)
        imported_names = {line.rpartition("|")[2].strip() for line in stderr}
    assert "flask" in imported_names
    assert imported_names.isdisjoint({"torch", "numba", "polars", "onnxruntime"})
