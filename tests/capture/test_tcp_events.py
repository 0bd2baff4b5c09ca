"""TLS, HTTP, SSH, SMB and DCE/RPC events, and fuzzing of every payload parser."""

import gzip
import io
import random
import ssl
from collections import Counter
from contextlib import suppress

import pytest
from capture.message_builders import (
    QUESTION_POINTER,
    SVCCTL_UUID,
    FromServer,
    build_client_hello,
    build_dns_name,
    build_dns_query,
    build_dns_response,
    build_pipe_transceive,
    build_rpc_bind,
    build_rpc_request,
    build_smb_create,
    build_smb_message,
    build_smb_write,
    build_tcp_exchange,
    build_tree_connect,
    build_udp_exchange,
    extract_event_columns,
    prefix_length,
    read_capture_events,
)
from capture.packet_builders import (
    CLIENT_IPV4,
    START_TIME,
    add_timestamps,
    build_pcap,
    mutate_bytes,
    read_capture_flows,
)

from vedette.traffic import lru_cache
from vedette.traffic.capture import create_meter, pcap, read_capture
from vedette.traffic.capture.events import extractor

pytestmark = pytest.mark.usefixtures("small_tables")

HTTP_REQUEST = b"GET /a?b=c HTTP/1.1\r\nhOsT: Example.org:8080\r\nUser-Agent: curl/8\r\n\r\n"
HTTP_COLUMNS = "host", "method", "uri", "user_agent"
WRITE_ACCESS = 0x12019F


def split_bytes(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def test_openssl_client_hello_yields_server_name():
    outgoing = ssl.MemoryBIO()
    context = ssl.create_default_context()
    client = context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="Secure.example")
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    packets = build_tcp_exchange(outgoing.read())
    assert extract_event_columns(packets, "ssl", "src_ip", "dest_port", "server_name") == [
        (CLIENT_IPV4, 7000, "secure.example")
    ]


@pytest.mark.parametrize("chunk_bytes", [500, 1 << 20])
@pytest.mark.parametrize(("segment_size", "record_size"), [(1460, 1 << 14), (536, 700)])
def test_client_hello_is_reassembled(monkeypatch, chunk_bytes, segment_size, record_size):
    monkeypatch.setattr(pcap, "CHUNK_BYTES", chunk_bytes)
    hello = build_client_hello(b"pq.example", key_share_size=1800, record_size=record_size)
    packets = build_tcp_exchange(*split_bytes(hello, segment_size), b"\x17\3\3\0\1x")
    assert extract_event_columns(packets, "ssl", "ts", "server_name") == [
        (START_TIME + 0.002, "pq.example")
    ]


@pytest.mark.parametrize("hello", [build_client_hello(None), build_client_hello(b"a.example")[:-1]])
def test_absent_or_truncated_server_name_is_null(hello):
    assert extract_event_columns(build_tcp_exchange(hello), "ssl", "server_name") == [None]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (HTTP_REQUEST, [("example.org", "GET", "/a?b=c", "curl/8")]),
        (
            b"CONNECT c2.example:443 HTTP/1.0\n\n",
            [("c2.example", "CONNECT", "c2.example:443", None)],
        ),
        (
            b"PUT http://u@c2.example/ HTTP/1.1\r\nHost: decoy.example\r\n\r\n",
            [("c2.example", "PUT", "http://u@c2.example/", None)],
        ),
        (b"POST /\xff\x1b HTTP/1.1\r\n\r\nHost: body\r\n", [(None, "POST", r"/\xff\x1b", None)]),
        (b"DELE file.txt\r\n", []),
        (b"OPTIONS sip:user@example.org SIP/2.0\r\n\r\n", []),
    ],
)
def test_http_request_fields(message, expected):
    assert extract_event_columns(build_tcp_exchange(message), "http", *HTTP_COLUMNS) == expected


@pytest.mark.parametrize("segment_size", [7, 30, len(HTTP_REQUEST) - 2])
def test_each_request_of_a_connection_is_reassembled(segment_size):
    segments = [*split_bytes(HTTP_REQUEST, segment_size), FromServer(b"HTTP/1.1 200 OK\r\n\r\n")]
    packets = build_tcp_exchange(*segments * 3)
    assert extract_event_columns(packets, "http", "user_agent") == ["curl/8"] * 3


def test_snap_length_does_not_truncate_the_host():
    packets = build_tcp_exchange(HTTP_REQUEST)
    assert extract_event_columns(packets, "http", "uri", "host", snap=72) == [("/a?b=c", None)]


def test_retransmission_is_no_event_but_a_reordered_segment_is():
    *handshake, first, second = build_tcp_exchange(HTTP_REQUEST, b"HEAD / HTTP/1.0\r\n\r\n")
    packets = [*handshake, second, first, first, second]
    assert extract_event_columns(packets, "http", "method") == ["HEAD", "GET"]


def test_incomplete_messages_beyond_capacity_are_reported_early(monkeypatch):
    monkeypatch.setattr(extractor, "MAX_INCOMPLETE_MESSAGES", 2)
    packets = [
        packet
        for port in range(40000, 40005)
        for packet in build_tcp_exchange(HTTP_REQUEST[:-2], ports=(port, 80))
    ]
    batch_sizes = []
    meter = create_meter(Counter(), on_events=lambda _, batch: batch_sizes.append(len(batch)))
    frames = meter.read_stream(io.BytesIO(build_pcap(add_timestamps(*packets))), "")
    assert next(frames).is_empty()  # The caller regains control although no flow has ended.
    assert batch_sizes == [3]
    list(meter.flush())
    assert batch_sizes == [3, 2]


def test_cache_evicts_the_least_recently_used_item(monkeypatch):
    monkeypatch.setattr(lru_cache, "MAX_CACHE_SIZE", 2)
    cache = lru_cache.LruCache()
    cache["a"], cache["b"] = 1, 2
    cache.get("a")
    cache["c"] = 3
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


@pytest.mark.parametrize("sender_types", [(bytes, FromServer), (FromServer, bytes), (FromServer,)])
def test_ssh_banners_are_one_event_from_the_client(sender_types):
    banners = [sender_type(b"SSH-2.0-OpenSSH_9.6\r\n") for sender_type in sender_types]
    packets = build_tcp_exchange(*banners, ports=(1025, 50022))
    assert extract_event_columns(packets, "ssh", "src_ip", "dest_port") == [(CLIENT_IPV4, 50022)]


def test_smb_files_have_their_share_and_action():
    admin_share, pipe_share = r"\\host\ADMIN$", r"\\host\IPC$"
    packets = build_tcp_exchange(
        *build_tree_connect(admin_share, tree_id=1),
        *build_tree_connect(pipe_share, tree_id=5),
        *build_tree_connect(r"\\host\denied", tree_id=9, status=0xC0000022),
        build_smb_message(build_smb_create("", 1), build_smb_create("é.exe", 1, WRITE_ACCESS)),
        build_smb_message(build_smb_create("Temp", 1, WRITE_ACCESS, options=1)),
        build_smb_message(build_smb_create("PSEXESVC", 5, WRITE_ACCESS)),
        build_smb_create("svcctl", 9, WRITE_ACCESS),
        ports=(40000, 445),
    )
    assert extract_event_columns(packets, "smb", "path", "file_name", "action") == [
        *((path, None, None) for path in (admin_share, pipe_share, r"\\host\denied")),
        (admin_share, "<share_root>", "SMB::FILE_OPEN"),
        (admin_share, "é.exe", "SMB::FILE_WRITE"),
        (admin_share, "Temp", "SMB::FILE_OPEN"),
        (pipe_share, "PSEXESVC", "SMB::FILE_OPEN"),
        (None, "svcctl", "SMB::FILE_OPEN"),
    ]


@pytest.mark.parametrize("byte_order", "<>")
def test_rpc_endpoint_depends_on_the_context_id(byte_order):
    other_uuid = "00020400-0000-0000-c000-000000000046"
    wmi_uuid = "9556dc99-828c-11cf-a37e-00aa003240c7"
    packets = build_tcp_exchange(
        build_rpc_request(0, 12, byte_order),  # Its bind was not captured.
        build_rpc_bind({0: other_uuid, 1: SVCCTL_UUID}, 11, byte_order),
        build_rpc_bind({2: wmi_uuid}, 14, byte_order) + build_rpc_request(2, 24, byte_order),
        build_rpc_request(1, 12, byte_order, flags=1),
        build_rpc_request(1, 12, byte_order, flags=2),  # The same call's last fragment.
        build_rpc_request(0, 6, byte_order),
        ports=(40000, 49667),
    )
    assert extract_event_columns(packets, "dce_rpc", "endpoint", "operation") == [
        ("IWbemServices", "ExecMethod"),
        ("svcctl", "CreateServiceW"),
        (f"unknown-{other_uuid}", "unknown-6"),
    ]


def test_each_named_pipe_has_its_own_rpc_contexts():
    commands = [
        build_smb_write(b"a", build_rpc_bind({0: SVCCTL_UUID})),
        build_pipe_transceive(b"b", build_rpc_bind({0: "1ff70682-0a51-30e8-076d-740be8cee98b"})),
        build_pipe_transceive(b"a", build_rpc_request(0, 19)),
        build_smb_write(b"b", build_rpc_request(0, 0)),
    ]
    packets = build_tcp_exchange(*map(build_smb_message, commands), ports=(40000, 445))
    assert extract_event_columns(packets, "dce_rpc", "operation") == ["StartServiceW", "NetrJobAdd"]


@pytest.mark.parametrize(
    ("name", "log_name", "column", "expected"),
    [
        ("copy_smb_CreateRequest", "smb", "action", "SMB::FILE_WRITE"),
        ("sharpsc_create_dcerpc_smb_svcctl", "dce_rpc", "operation", "CreateServiceA"),
        ("sharpwmi_create_dcerpc_wmi", "dce_rpc", "operation", "ExecMethod"),
    ],
)
def test_real_lateral_movement_is_named(data_dir, name, log_name, column, expected):
    with gzip.open(data_dir / f"telemetry/otrf/lat-covenant_{name}.pcap.gz") as stream:
        events = read_capture_events(stream)[log_name]
    assert {
        (event["src_ip"], event["dest_ip"]) for event in events if event[column] == expected
    } == {("172.18.39.5", "172.18.39.6")}


def test_fuzzed_payloads_yield_valid_events_and_the_same_flows():
    rng = random.Random(0)
    query = build_dns_query(build_dns_name(b"\xff" * 20, b"example"))
    response = build_dns_response(
        query, [(5, QUESTION_POINTER), (1, bytes(4)), (28, bytes(16))] * 2
    )
    bind = build_rpc_bind({0: SVCCTL_UUID})
    request = build_rpc_request(0, 12)
    tcp_payloads = [
        prefix_length(query, 2) + prefix_length(response, 2),
        build_client_hello(b"a.example", record_size=60),
        HTTP_REQUEST,
        b"SSH-2.0-x\r\n",
        bind + request,
        *build_tree_connect(r"\\host\C$", 1),
        build_smb_message(build_smb_create("a", 1), build_smb_write(b"a", bind)),
        build_smb_message(build_pipe_transceive(b"a", request)),
    ]

    def mutate_payloads(payloads):
        seeds = rng.choices(payloads, k=8000)
        return (type(seed)(mutate_bytes(seed, rng)) for seed in seeds)

    packets = build_udp_exchange(*mutate_payloads([query, response]))
    packets += build_tcp_exchange(*mutate_payloads(tcp_payloads), ports=(40000, 53))
    capture = build_pcap(add_timestamps(*packets))
    events = read_capture_events(capture)
    assert len(events) == 6
    assert min(map(len, events.values())) > 100
    assert all((event["query"] or "").isprintable() for event in events["dns"])
    frames = read_capture(io.BytesIO(capture), "", Counter(), lambda *_: None)
    assert [flow for frame in frames for flow in frame.to_dicts()] == read_capture_flows(capture)
