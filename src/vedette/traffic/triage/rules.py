"""`Rule`: the scope of a suppression, from a verdict, `--allow`, a rules file or a label file."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from ipaddress import ip_address, ip_network
from typing import Any, Literal, NamedTuple, Protocol

from vedette.errors import CorruptFileError, ErrorCode, InputError
from vedette.traffic.incidents.incident import Incident, format_time

type Scope = Literal["exact", "any-source", "any-destination"]

NO_DOMAIN = "-"
"""As a rule's `domain`, it matches only a destination without a name."""
MODEL_RULES_SECTION = "rules"
"""Of a model file: the rules from the benign rows of a label file."""


class IncidentFields(Protocol):
    """What a rule reads. The tracker's mutable incidents have these too."""

    @property
    def id(self) -> int: ...
    @property
    def type(self) -> str: ...
    @property
    def source(self) -> str | None: ...
    @property
    def destination(self) -> str | None: ...
    @property
    def domain(self) -> str | None: ...
    @property
    def port(self) -> int | None: ...
    @property
    def direction(self) -> str: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Rule:
    """It matches an incident that has every field that is set. Field names are stored keys.

    A field that is set never matches an incident that has many values for it.
    """

    type: str | None = None
    source: str | None = None
    """This and `destination` are an address or a CIDR block."""
    destination: str | None = None
    domain: str | None = None
    parent_domain: str | None = None
    """This name or any below it. It is a separate field, since a logged name may contain `*`."""
    port: int | None = None
    direction: str | None = None
    expires_at: float | None = None
    """By the system clock, in seconds since 1970 UTC."""

    def matches_incident(self, incident: IncidentFields) -> bool:
        domain = incident.domain or NO_DOMAIN
        return (
            self.type in (None, incident.type)
            and self.port in (None, incident.port)
            and self.direction in (None, incident.direction)
            and self.domain in (None, domain)
            and (not self.parent_domain or f".{domain}".endswith(f".{self.parent_domain}"))
            and _contains_address(self.source, incident.source)
            and _contains_address(self.destination, incident.destination)
        )

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        """Return the rule as a line of a rules file."""
        terms = []
        for name, value in self.to_json().items():
            if name == "parent_domain":
                terms.append(f"domain=*.{value}")
            elif name == "expires_at":
                terms.append(f"expires={format_time(value)}")
            else:
                terms.append(f"{name}={shlex.quote(str(value))}")
        return " ".join(terms)


class ConfirmedAttacks(NamedTuple):
    """The incidents that have an active malicious verdict."""

    incident_ids: frozenset[int] = frozenset()
    channels: frozenset[tuple[str | None, str | None]] = frozenset()
    """Their sources and destination identities. A source of None stands for many."""

    def has_channel(self, source: str | None, identity: str) -> bool:
        return (source, identity) in self.channels or (None, identity) in self.channels


NO_ATTACKS = ConfirmedAttacks()


class RuleSet:
    """Rules, indexed so that matching does not slow down as verdicts accumulate."""

    def __init__(self, rules: Iterable[Rule] = (), attacks: ConfirmedAttacks = NO_ATTACKS) -> None:
        """No rule matches an incident of `attacks`."""
        self.attacks = attacks
        self._rules_by_key: dict[str | None, list[Rule]] = defaultdict(list)
        for rule in rules:
            keys = (rule.source, rule.destination, rule.domain, rule.parent_domain)
            literal_keys = (key for key in keys if key and key != NO_DOMAIN and "/" not in key)
            self._rules_by_key[next(literal_keys, None)].append(rule)

    def find_rule(self, incident: IncidentFields) -> Rule | None:
        """Return a rule that suppresses `incident`, or None."""
        if not self._rules_by_key or incident.id in self.attacks.incident_ids:
            return None
        labels = incident.domain.split(".") if incident.domain else []
        domains = (".".join(labels[index:]) for index in range(len(labels)))
        for key in dict.fromkeys((incident.source, incident.destination, *domains, None)):
            for rule in self._rules_by_key.get(key, ()):
                if rule.matches_incident(incident):
                    return rule
        return None


def create_rule(incident: Incident, scope: Scope = "exact") -> Rule:
    """Return the rule for the incident's type, source and destination identity, or a wider one."""
    fields: dict[str, Any] = {}
    if scope != "any-source":
        fields["source"] = incident.source
    if scope != "any-destination":
        if incident.domain:
            fields["domain"] = incident.domain
        elif incident.destination:
            # The address may be a proxy or a resolver, which also relays named destinations.
            fields |= {"destination": incident.destination, "domain": NO_DOMAIN}
        else:
            fields["port"] = incident.port
    if not fields.get("source"):
        fields["direction"] = incident.direction
    rule = Rule(type=incident.type, **fields)
    is_inbound_noise = scope == "exact" and incident.direction == "inbound"
    if not (rule.source or rule.domain or is_inbound_noise):
        raise InputError(
            f"With scope {scope}, incident {incident.id} gives a rule with neither a source nor a "
            f"destination. To suppress that much, pass --allow '{rule}' to hunt or watch.",
            ErrorCode.INVALID_OPTION,
        )
    return rule


def parse_model_rules(metadata: Mapping[str, Any]) -> list[Rule]:
    """Validate and return the rules of an untrusted model file."""
    try:
        rules = [Rule(**fields) for fields in metadata["rules"]]
        for rule in rules:
            for name, value in rule.to_json().items():
                if name == "expires_at" or type(value) is not (int if name == "port" else str):
                    raise TypeError(f"{name} is {value!r}")
                if name in ("source", "destination"):
                    ip_address(value)
            if not (rule.type and (rule.source or rule.destination or rule.domain)):
                raise ValueError("a rule has no type or no endpoint")
    except (KeyError, TypeError, ValueError) as error:
        raise CorruptFileError(
            f"The model's section {MODEL_RULES_SECTION!r} is invalid ({error}). Retrain the model."
        ) from error
    return rules


@lru_cache(1 << 14)
def _contains_address(block: str | None, address: str | None) -> bool:
    if block is None or block == address:
        return True
    return address is not None and "/" in block and ip_address(address) in ip_network(block)
