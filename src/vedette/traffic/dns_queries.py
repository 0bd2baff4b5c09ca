"""DNS events as the rows that the tunnel and DGA detectors read."""

from typing import NamedTuple

import numpy as np
import polars as pl

from vedette.durations import DAY
from vedette.kernels.jit import inline_subroutine
from vedette.section import Array
from vedette.traffic.detectors.state_table import (
    Record,
    StateTable,
    hash_addresses,
    hash_strings,
    mark_seen,
    peek_entry,
)
from vedette.traffic.encoded_names import EncodedNames, encode_names

DNS_PORT = 53

_QUERY_ROW = np.dtype(
    [
        ("time", "f8"),
        *((name, "u8") for name in ("source", "destination", "domain", "query")),
        ("value", "f8"),
        ("is_marked", "?"),
    ],
    align=True,
)


class DnsQueries(NamedTuple):
    """Each field has an item for every DNS event of a batch."""

    events: pl.DataFrame
    """With each query's registered `domain`."""
    names: EncodedNames
    rows: Array
    """`value` and `is_marked` are zero. A detector may set them in a copy."""
    is_unicast: Array
    """True for a query to `DNS_PORT` whose name has a registered domain."""

    def replace_domains(self, expression: pl.Expr) -> DnsQueries:
        """Return a copy whose domains are an expression on the columns of `names.values`."""
        values = self.names.values.with_columns(domain=expression)
        names = self.names._replace(values=values, domain_keys=hash_strings(values["domain"]))
        return _create_queries(self.events, names)._replace(is_unicast=self.is_unicast)


def encode_queries(events: pl.DataFrame) -> DnsQueries:
    return _create_queries(events, encode_names(events["query"]))


def _create_queries(events: pl.DataFrame, names: EncodedNames) -> DnsQueries:
    rows = np.zeros(events.height, _QUERY_ROW)
    rows["time"] = events["ts"].to_numpy()
    rows["source"], rows["destination"] = map(hash_addresses, (events["src_ip"], events["dest_ip"]))
    rows["domain"], rows["query"] = names.domain_keys[names.codes], names.name_keys[names.codes]
    is_unicast = (events["dest_port"].to_numpy() == DNS_PORT) & (rows["domain"] != 0)
    events = events.with_columns(domain=names.values["domain"][names.codes])
    return DnsQueries(events, names, rows, is_unicast)


@inline_subroutine
def detect_resolver(seen: StateTable, query: Record) -> bool:
    """Record the query's server, and return True if its source has also received a query."""
    mark_seen(seen, query.destination, query.time, DAY)
    return bool(peek_entry(seen, query.source).key != 0)
