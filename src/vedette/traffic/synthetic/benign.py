"""Ordinary traffic that resembles an attack. Each function simulates one day of one cause."""

from collections.abc import Callable, Iterator
from functools import cache, wraps

import numpy as np
from numpy.random import Generator

from vedette.durations import DAY, HOUR
from vedette.section import Array
from vedette.traffic.logs.protocols import DNS
from vedette.traffic.logs.schema import ICMP, UDP
from vedette.traffic.synthetic.connections import (
    DYNAMIC_RPC_PORT,
    Session,
    Transfer,
    create_connections,
    create_dns_queries,
    create_sessions,
    create_web_connections,
    sample_timer_times,
    sample_transfers,
)
from vedette.traffic.synthetic.internet import (
    BASE32_ALPHABET,
    HEX_ALPHABET,
    resolve_name,
    sample_addresses,
    sample_domains,
    sample_host_names,
    sample_strings,
)
from vedette.traffic.synthetic.office import OFFICE_DOMAIN, Client, Office
from vedette.traffic.synthetic.telemetry import Telemetry, merge_telemetry

type Simulator = Callable[[Generator, Office], Telemetry]

BENIGN_SIMULATORS: dict[str, Simulator] = {}
"""Every `simulate_` function of this module, by the rest of its name."""

_POLLERS = (
    # The name, the period in seconds, the jitter, the port and the fraction of clients.
    ("settings.desktop-os.example", 1800, 0.1, 443, 1.0),
    ("events.desktop-os.example", 900, 0.3, 443, 1.0),
    ("ctldl.os-update.example", 3600, 0.0, 80, 1.0),
    ("safebrowsing.browser-vendor.example", 1800, 0.05, 443, 0.8),
    ("update.browser-vendor.example", 5 * HOUR, 0.1, 443, 0.8),
    ("agent.endpoint-guard.test", 60, 0.0, 443, 1.0),
    ("connectivity-check.linux-distro.example", 300, 0.0, 80, 0.15),
    ("api.weather-widget.test", 1200, 0.0, 443, 0.25),
    ("telemetry.code-editor.test", 600, 0.2, 443, 0.15),
)
_DOMAIN_LOGON = (
    Session(88, Transfer(1700, 1700, 0.02)),
    Session(389, Transfer(2800, 6000, 0.2)),
    Session(135, Transfer(330, 280, 15), ["epmapper.ept_map"]),
    Session(
        DYNAMIC_RPC_PORT,
        Transfer(3500, 1400, 15),
        ["netlogon.NetrLogonGetDomainInfo", "drsuapi.DRSBind", "drsuapi.DRSCrackNames"],
    ),
    Session(
        445,
        Transfer(4500, 2000, 12),
        ["samr.SamrConnect5", "lsarpc.LsarLookupNames3", "srvsvc.NetrShareGetInfo"],
        "IPC$",
    ),
    Session(445, Transfer(7000, 9000, 12), share="SYSVOL", file_actions=[("FILE_OPEN", "gpt.ini")]),
)
_FILE_SESSION = Session(
    445,
    Transfer(3e6, 20e6, 1.5 * HOUR),
    ["srvsvc.NetrShareEnum"],
    "Projects",
    [("FILE_OPEN", "budget.xlsx"), ("FILE_WRITE", "budget.xlsx"), ("FILE_OPEN", "setup.exe")],
)
_PRINT_SESSION = Session(445, Transfer(900_000, 8000, 20), ["spoolss.RpcOpenPrinterEx"], "IPC$")


def _register_simulator(
    iter_parts: Callable[[Generator, Office], Iterator[Telemetry]],
) -> Simulator:
    """Add `iter_parts` to `BENIGN_SIMULATORS`, as a function that merges what it yields."""

    @wraps(iter_parts)
    def simulate(rng: Generator, office: Office) -> Telemetry:
        return merge_telemetry(iter_parts(rng, office))

    BENIGN_SIMULATORS[iter_parts.__name__.removeprefix("simulate_")] = simulate
    return simulate


@_register_simulator
def simulate_multicast(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate SSDP, mDNS, NetBIOS and DHCP announcements, which nothing answers."""
    groups = (
        ("239.255.255.250", 1900, 120),
        ("224.0.0.251", 5353, 900),
        (f"{office.prefix}.255", 138, 720),
        ("255.255.255.255", 67, 600),
    )
    for group, port, period in groups:
        times, sources = _sample_client_timers(rng, office, period, period + 1)
        transfer = Transfer(700, 0, 3)
        announcements = create_connections(
            rng, times, sources, group, port, transfer, protocol=UDP, state="S0", message_count=4
        )
        if port == 5353:
            yield announcements.with_events(DNS, query="_ipp._tcp.local", query_type="PTR")
        else:
            yield announcements


@_register_simulator
def simulate_ntp(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate clients of the local server, which polls pool members that it resolved at boot."""
    server, transfer = office.domain_controller, Transfer(48, 48, 0.02)
    times, sources = _sample_client_timers(rng, office, 1024, 1025)
    yield create_connections(rng, times, sources, server, 123, transfer, protocol=UDP)
    for member, period in zip(sample_addresses(rng, 4), (64, 256, 1024, 1024), strict=True):
        times = sample_timer_times(rng, office.start_time, DAY, period, period + 3)
        yield create_connections(
            rng, times, server, member, 123, transfer, protocol=UDP, src_port=123, service="ntp"
        )


@_register_simulator
def simulate_resolver(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate recursion to many name servers, with mistyped and expired names, and timeouts."""
    count, resolver = 250 * office.client_count, office.domain_controller
    names = _sample_sites(rng, count).tolist()
    answers: list[str | None] = list(map(resolve_name, names))
    for index, name in enumerate(sample_host_names(rng, count // 100)):
        names[100 * index], answers[100 * index] = name, None
    servers = np.array([resolve_name(f"ns.{name.partition('.')[2]}") for name in names])
    times = office.sample_work_times(rng, count)
    yield create_dns_queries(rng, times, resolver, servers, names, answers)
    lost = rng.random(count) < 0.03
    yield create_connections(
        rng, times[lost] - 0.8, resolver, servers[lost], 53, Transfer(45), protocol=UDP, state="S0"
    )


@_register_simulator
def simulate_proxy(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate three clients that browse through a proxy, and the proxy's own connections."""
    proxy = Client(office.proxy, office.domain_controller)
    for client in office.clients[-3:]:
        times, names, transfer = _sample_page_loads(rng, office)
        yield create_web_connections(
            rng, times, client._replace(proxy=office.proxy), names, transfer
        )
        yield create_web_connections(rng, times + 0.11, proxy, names, transfer)


@_register_simulator
def simulate_pollers(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate update checks and telemetry, some on every client and some on few."""
    sizes = rng.uniform([600, 1000], [3000, 7000], (len(_POLLERS), 2))
    for client in office.clients:
        uptime = office.sample_uptime(rng)
        for (name, period, jitter, port, fraction), size in zip(_POLLERS, sizes, strict=True):
            if rng.random() < fraction:
                limits = period * (1 - jitter), period * (1 + jitter) + 0.5
                times = sample_timer_times(rng, *uptime, *limits)
                medians = Transfer(size[0], size[1], 0.4)
                transfer = sample_transfers(rng, len(times), medians, 0.02 + jitter)
                yield create_web_connections(
                    rng, times, client, name, transfer, port=port, address_count=4
                )


@_register_simulator
def simulate_browsing(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate page loads, each a burst of connections to a site and to third parties."""
    for client in office.clients:
        times, names, transfer = _sample_page_loads(rng, office)
        yield create_web_connections(rng, times, client, names, transfer, address_count=2)


@_register_simulator
def simulate_video_calls(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate TLS signaling, and UDP media to a relay that no DNS answer names."""
    for start_time in office.sample_work_times(rng, office.client_count // 2):
        client, times = office.sample_client(rng), np.array([start_time])
        duration, relay = HOUR * rng.uniform(0.4, 2), sample_addresses(rng, 1)[0]
        signaling = Transfer(60 * duration, 150 * duration, duration)
        yield create_web_connections(
            rng,
            times,
            client,
            "meet.video-calls.example",
            signaling,
            message_count=int(duration / 5),
        )
        # A presenter sends more than it receives.
        sent, received = duration * rng.uniform(20_000, 300_000, 2)
        yield create_connections(
            rng,
            times + 2,
            client.address,
            relay,
            rng.choice([3478, 8801, 19305]),
            Transfer(sent, received, duration),
            protocol=UDP,
            message_count=int(50 * duration),
        )


@_register_simulator
def simulate_bittorrent(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate three hours of tracker announces, DHT queries and peers, half of them offline."""
    client, start_time = office.sample_client(rng), office.sample_work_times(rng, 1)[0]
    times = sample_timer_times(rng, start_time, 3 * HOUR, 1800, 1801)
    tracker = "tracker.linux-distro.example"
    yield create_web_connections(rng, times, client, tracker, Transfer(420, 600, 0.3), port=80)

    def sample_peers(count: int) -> tuple[Array, str, list[str], Array]:
        ports = np.where(rng.random(count) < 0.3, 6881, rng.integers(1025, 65535, count))
        times = start_time + 3 * HOUR * rng.beta(0.7, 1.5, count)
        return times, client.address, sample_addresses(rng, count), ports

    states = rng.choice(["SF", "S0"], 1500)
    yield create_connections(
        rng,
        *sample_peers(1500),
        Transfer(100, 300, 0.2),
        protocol=UDP,
        state=states,
        src_port=51413,
    )
    states = rng.choice(["SF", "S0", "REJ"], 400, p=[0.35, 0.5, 0.15])
    transfer = sample_transfers(rng, 400, Transfer(60_000, 400_000, 30), 2)
    transfer = transfer._replace(duration=np.minimum(transfer.duration, HOUR))
    yield create_connections(rng, *sample_peers(400), transfer, state=states)


@_register_simulator
def simulate_traceroute(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate three UDP probes per hop to consecutive ports, and the routers' ICMP errors."""
    client = office.sample_client(rng).address
    for start_time, hop_count in zip(office.sample_work_times(rng, 3), (12, 18, 30), strict=True):
        target, *routers = sample_addresses(rng, 12)
        times = start_time + np.cumsum(rng.exponential(0.1, 3 * hop_count))
        ports = 33434 + np.arange(len(times))
        yield create_connections(
            rng, times, client, target, ports, Transfer(32), protocol=UDP, state="S0"
        )
        yield _create_icmp_errors(rng, times[:33:3] + 0.02, routers, client, 11, 0)


@_register_simulator
def simulate_icmp_errors(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate "port unreachable" for late datagrams, and routers' "host unreachable"."""
    count = 40 * office.client_count
    clients = rng.choice([client.address for client in office.clients], count)
    for sources, destinations, code in (
        (clients, office.domain_controller, 3),
        (office.domain_controller, sample_addresses(rng, count), 3),
        (sample_addresses(rng, count), clients, 1),
    ):
        times = office.sample_work_times(rng, count)
        yield _create_icmp_errors(rng, times, sources, destinations, 3, code)


@_register_simulator
def simulate_attachment(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate an 8 MB attachment by SMTP, which Base64 enlarges, and one by webmail."""
    for name, port, sent in ("smtp.mailbox.example", 465, 11e6), ("web.postbox.test", 443, 8e6):
        times, client = office.sample_work_times(rng, 1), office.sample_client(rng)
        yield create_web_connections(rng, times, client, name, Transfer(sent, 7000, 12), port=port)


@_register_simulator
def simulate_mail_polling(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate IMAP checks of the office's provider, and one client's POP3 checks of its own."""
    accounts = [(client, "imap.mailbox.example", 993) for client in office.clients[::2]]
    for client, name, port in [*accounts, (office.sample_client(rng), "pop.postbox.test", 995)]:
        period = int(rng.choice([300, 600]))
        times = sample_timer_times(rng, *office.sample_uptime(rng), period, period + 1)
        mail_bytes = (rng.random(len(times)) < 0.2) * rng.lognormal(np.log(40_000), 1.5, len(times))
        transfer = Transfer(900 + mail_bytes // 200, 5500 + mail_bytes, 1.2)
        yield create_web_connections(rng, times, client, name, transfer, port=port, message_count=8)


@_register_simulator
def simulate_push_connections(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate notification and chat connections that stay open while the client is on."""
    services = (  # The name, the port, the keepalive period and the fraction of clients.
        ("push.desktop-os.example", 443, 240, 1.0),
        ("mtalk.browser-vendor.example", 5228, 45, 0.7),
        ("wss.team-chat.test", 443, 10, 0.5),
        ("courier.phone-vendor.test", 5223, 600, 0.1),
    )
    for client in office.clients:
        start_time, duration = office.sample_uptime(rng)
        for name, port, period, fraction in services:
            if rng.random() < fraction:
                durations = (duration - 60) * rng.dirichlet(np.ones(rng.integers(1, 4)))
                times = start_time + rng.uniform(1, 60) + np.cumsum(durations) - durations
                counts = 3 + durations // period
                transfer = Transfer(2000 + 60 * counts, 6000 + 150 * counts, durations)
                yield create_web_connections(
                    rng, times, client, name, transfer, port=port, message_count=counts
                )


@_register_simulator
def simulate_antivirus_lookups(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate reputation queries that encode a file's hash, as McAfee and Sophos send them."""
    for client in office.clients:
        count = int(rng.integers(30, 250))
        times = rng.choice(office.sample_work_times(rng, 10), count) + rng.exponential(40, count)
        hashes = sample_strings(rng, count, 26, 26, BASE32_ALPHABET)
        queries = [f"0.19-a3000071.{digest}.avqs.endpoint-guard.test" for digest in hashes]
        answers = ["127.129.0.128" if value < 0.4 else None for value in rng.random(count)]
        yield create_dns_queries(rng, times, client.address, client.resolver, queries, answers)


@_register_simulator
def simulate_cdn_lookups(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate connections to machine-generated names of video caches and advertising frames."""
    caches = sample_strings(rng, 150, 8, 8, BASE32_ALPHABET)
    for client in office.clients[::2]:
        count = int(rng.integers(20, 120))
        frames = sample_strings(rng, count, 32, 32, HEX_ALPHABET)
        names = [f"{label}.safeframe.ad-exchange.example" for label in frames]
        names += [f"rr3---sn-{label}.video-cdn.example" for label in rng.choice(caches, count)]
        times = rng.permutation(office.sample_work_times(rng, len(names)))
        transfer = sample_transfers(rng, len(names), Transfer(2500, 200_000, 15))
        yield create_web_connections(rng, times, client, names, transfer)


@_register_simulator
def simulate_chrome_probes(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate three random labels at each start or network change, with and without a suffix."""
    for client in office.clients:
        times = office.sample_work_times(rng, int(rng.integers(2, 12))).repeat(6)
        labels = sample_strings(rng, len(times) // 2, 7, 15)
        queries = [name for label in labels for name in (f"{label}.{OFFICE_DOMAIN}", label)]
        times += rng.uniform(0, 0.1, len(times))
        yield create_dns_queries(rng, times, client.address, client.resolver, queries)


@_register_simulator
def simulate_domain_logons(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate logons and Group Policy refreshes, which Windows repeats every 90 to 120 min."""
    times, sources = _sample_client_timers(rng, office, 1.5 * HOUR, 2 * HOUR)
    yield create_sessions(rng, times, sources, office.domain_controller, _DOMAIN_LOGON)


@_register_simulator
def simulate_file_server(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate long sessions with a file share, and print jobs."""
    for session in _FILE_SESSION, _PRINT_SESSION:
        times = office.sample_work_times(rng, 3 * office.client_count)
        sources = rng.choice([client.address for client in office.clients], len(times))
        yield create_sessions(rng, times, sources, office.file_server, [session])


@_register_simulator
def simulate_outage(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate 40 minutes without an uplink: every client retries, and its lookups fail."""
    start_time, duration = office.sample_work_times(rng, 1)[0], 2400
    services = [name for name, *_ in _POLLERS]
    for client in office.clients:
        names = np.concatenate([rng.choice(services, 150), _sample_sites(rng, 100)]).tolist()
        times = start_time + rng.uniform(0, duration, len(names))
        yield create_dns_queries(
            rng, times, client.address, client.resolver, names, error_code="SERVFAIL"
        )
        # Applications retry cached addresses, and an agent reconnects on a fixed timer.
        retry_times = sample_timer_times(rng, start_time, duration, 30, 30.5)
        names += ["agent.endpoint-guard.test"] * len(retry_times)
        yield create_connections(
            rng,
            np.concatenate([times + 0.1, retry_times]),
            client.address,
            list(map(resolve_name, names)),
            443,
            Transfer(duration=3),
            state="S0",
            message_count=3,
        )


@_register_simulator
def simulate_inbound_noise(rng: Generator, office: Office) -> Iterator[Telemetry]:
    """Simulate the Internet's background scanning of one exposed server."""
    count = 3000
    times = rng.uniform(office.start_time, office.end_time, count)
    sources = np.array(sample_addresses(rng, count))[(count * rng.random(count) ** 4).astype(int)]
    common_ports = rng.choice([22, 23, 23, 80, 443, 445, 1433, 3389, 5555, 8080], count)
    ports = np.where(rng.random(count) < 0.5, common_ports, rng.integers(1, 65536, count))
    states = np.where(np.isin(ports, (80, 443)), "SF", "S0")
    transfer = sample_transfers(rng, count, Transfer(250, 900, 0.5), 0.5)
    yield create_connections(rng, times, sources, office.web_server, ports, transfer, state=states)


@cache
def _list_sites() -> Array:
    """Return the sites by popularity. They are fixed, so that offices share the popular ones."""
    domains = sample_domains(np.random.default_rng(0), 1500)
    return np.array([f"www.{domain}" for domain in domains])


def _sample_sites(rng: Generator, count: int) -> Array:
    """Return names whose popularity follows Zipf's law."""
    sites = _list_sites()
    return np.asarray(sites[(len(sites) ** rng.random(count)).astype(int) - 1])


def _sample_page_loads(rng: Generator, office: Office) -> tuple[Array, Array, Transfer]:
    page_count = int(rng.integers(30, 120))
    page_times = rng.choice(office.sample_work_times(rng, 12), page_count)
    page_times += rng.exponential(400, page_count)
    times = page_times.repeat(rng.geometric(1 / 7, page_count))
    times += rng.exponential(1.0, len(times))
    transfer = sample_transfers(rng, len(times), Transfer(2200, 25_000, 12), 1.2)
    return times, _sample_sites(rng, len(times)), transfer


def _sample_client_timers(
    rng: Generator, office: Office, min_interval: float, max_interval: float
) -> tuple[Array, Array]:
    """Return the times of one timer on each client, and the client's address for each time."""
    times = [
        sample_timer_times(rng, *office.sample_uptime(rng), min_interval, max_interval)
        for _ in office.clients
    ]
    sources = np.repeat([client.address for client in office.clients], list(map(len, times)))
    return np.concatenate(times), sources


def _create_icmp_errors(
    rng: Generator, times: Array, source: object, destination: object, icmp_type: int, code: int
) -> Telemetry:
    return create_connections(
        rng,
        times,
        source,
        destination,
        code,
        Transfer(56),
        protocol=ICMP,
        state="OTH",
        src_port=icmp_type,
    )
