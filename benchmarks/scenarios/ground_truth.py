"""What each set in $VEDETTE_DATA/telemetry contains. Its README.md gives the sources."""

from typing import NamedTuple

from vedette.traffic.names import get_registered_domain

C2_TYPES = ("beacon", "long_connection")
TUNING_NOTE = (
    "No real set is held out: the detectors' settings were chosen with all of them in view."
)


class Endpoints(NamedTuple):
    """The parties to an attack. None matches any value."""

    source: str | None
    destination: str | None = None
    domain: str | None = None

    def matches_detection(self, detection):
        """Return True if `detection` is about these parties. In it, None stands for many."""
        is_source = self.source is not None and detection.source == self.source
        has_no_target = (detection.destination, detection.domain) == (None, None)
        if has_no_target or (self.destination, self.domain) == (None, None):
            return is_source
        is_destination = self.destination is not None and detection.destination == self.destination
        is_domain = None not in (self.domain, detection.domain) and (
            get_registered_domain(detection.domain) == get_registered_domain(self.domain)
        )
        is_any_source = None in (self.source, detection.source)
        return (is_destination or is_domain) and (is_source or is_any_source)


class Scenario(NamedTuple):
    path: str
    category: str
    types: tuple[str, ...]
    """The incident types that count as right."""
    endpoints: Endpoints
    home_net: tuple[str, ...] = ()
    """Specified only where a laboratory uses private addresses for the Internet."""
    accepts_finding: bool = False
    """True for a capture of a few flows, where a finding below the alert threshold is enough."""


class BenignNetwork(NamedTuple):
    path: str
    hosts: tuple[str, ...]
    """One address for each monitored host."""
    c2_address: str | None = None
    """Rows with this address are removed, and the rest is presumed benign."""
    has_inbound_attacks: bool = False
    """True if the publisher labels every inbound flow as an attack."""

    def is_benign(self, detection):
        return not (self.has_inbound_attacks and detection.direction == "inbound")


def _list_hosts(prefix, *host_numbers):
    return tuple(f"{prefix}.{number}" for number in host_numbers)


def _create_c2_scenario(path, source, destination=None, domain=None, home_net=()):
    return Scenario(path, "C2 channel", C2_TYPES, Endpoints(source, destination, domain), home_net)


_APT29_HOME_NET = ("10.0.0.0/8",)
_OTRF_HOME_NET = ("172.18.0.0/16",)
_OTRF_TECHNIQUES = (
    "copy_smb_CreateRequest",
    "dcom_executeexcel4macro_allowed",
    "dcom_executeexcel4macro_blocked",
    "dcom_registerxll",
    "psremoting_command",
    "sc_query_dcerpc_smb_svcctl",
    "sharpsc_create_dcerpc_smb_svcctl",
    "sharpsc_query_dcerpc_smb_svcctl",
    "sharpsc_start_dcerpc_smb_svcctl",
    "sharpsc_stop_dcerpc_smb_svcctl",
    "sharpwmi_create_dcerpc_wmi",
    "wmi_remote_event_subscription_ActiveScriptEventConsumers",
)
_DACA_CAPTURES = (
    "c2-dns2tcp-bind9",
    "c2-dns2tcp-coredns",
    "c2-dnscat-bind9",
    "c2-dnscat-coredns",
    "transfer-dns2tcp-bind9",
    "transfer-iodine-bind9",
)

# The OTRF captures last two minutes and have at most one C2 flow, which is not a scenario.
SCENARIOS = (
    _create_c2_scenario("motd-taidoor", "192.168.99.51", "104.248.234.238"),
    _create_c2_scenario("motd-numinon", "192.168.2.115", "64.23.212.29"),
    _create_c2_scenario("rita-proxy", "10.136.0.18", domain="www.honestimnotevil.com"),
    _create_c2_scenario("apt29-day1", "10.0.1.6", "192.168.0.4", home_net=_APT29_HOME_NET),
    _create_c2_scenario("apt29-day1", "10.0.1.4", "192.168.0.5", home_net=_APT29_HOME_NET),
    _create_c2_scenario("ctu-001", "192.168.1.115", "41.108.179.197"),
    _create_c2_scenario("ctu-remcos", "192.168.1.107", "66.63.168.35"),
    # These two bots have many peers, so any channel from the infected host counts.
    _create_c2_scenario("ctu-botnet-4", "10.0.2.19"),
    _create_c2_scenario("ctu-009", "192.168.1.113"),
    *(
        Scenario(f"daca/{name}.pcap.gz", "DNS tunnel", ("dns_tunnel",), Endpoints("192.168.0.30"))
        for name in _DACA_CAPTURES
    ),
    Scenario(
        "apt29-day1",
        "lateral movement",
        ("lateral_movement",),
        Endpoints("10.0.1.4", "10.0.1.6"),
        _APT29_HOME_NET,
    ),
    *(
        Scenario(
            f"otrf/lat-covenant_{technique}.pcap.gz",
            "lateral movement",
            ("lateral_movement",),
            Endpoints("172.18.39.5", "172.18.39.6"),
            _OTRF_HOME_NET,
            accepts_finding=True,
        )
        for technique in _OTRF_TECHNIQUES
    ),
    Scenario(
        "otrf/dis-covenant_getdomaingroup_ldap_searchrequest_domain_admins.pcap.gz",
        "discovery",
        ("scan", "lateral_movement"),
        Endpoints("172.18.39.5", "172.18.38.5"),
        _OTRF_HOME_NET,
    ),
    Scenario("ctu-002", "scan", ("scan",), Endpoints("172.16.1.11")),
    Scenario("scan-vertical", "scan", ("scan",), Endpoints("192.168.1.9", "45.33.32.156")),
    Scenario("scan-horizontal", "scan", ("scan",), Endpoints("10.0.2.112")),
    Scenario(
        "ssh-guessing", "brute force", ("brute_force",), Endpoints("147.32.80.40", "147.32.80.37")
    ),
)

HELD_OUT_LOGS = (
    *("../iot-23/capture-34-1.conn.log.labeled", "../formats/logs/argus-tab.binetflow"),
    *("../formats/logs/argus-comma.binetflow", "../formats/logs/netflow.nfdump"),
    *("../formats/logs/suricata.eve.json", "../formats/logs/bro-2014.conn.log"),
    *("../formats/logs/zeek-json.conn.log", "wrccdc"),
)
"""No setting or rule was chosen on these. They have no ground truth here."""

BENIGN_NETWORKS = (
    BenignNetwork(
        "motd-taidoor", _list_hosts("192.168.99", 10, 51, 52, 53, 54, 55), "104.248.234.238"
    ),
    BenignNetwork("ctu-008", ("147.32.81.167",), has_inbound_attacks=True),
    BenignNetwork("ctu-sme", ("192.168.1.109",)),
    BenignNetwork("home-proxy", _list_hosts("10.0.0", 11, 111, 238)),
    BenignNetwork(
        "motd-numinon", _list_hosts("192.168.2", 1, 13, 115, 126, 138, 142, 181), "64.23.212.29"
    ),
    BenignNetwork("ctu-010", ("147.32.83.234",), has_inbound_attacks=True),
    BenignNetwork("ctu-011", ("147.32.83.165",), has_inbound_attacks=True),
    BenignNetwork("iot23-4-1", ("192.168.1.132",)),
)
