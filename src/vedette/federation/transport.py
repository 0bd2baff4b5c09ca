"""How queries reach sites: in one process, over the network, or through a decorator of either."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from vedette.federation.query import Query, Replies
from vedette.federation.sparse_arrays import count_encoded_bytes
from vedette.scoring.metrics import Metrics
from vedette.section import Array, Section, Sections

ALL_SITES = ""
"""The site name of a reply that is already a sum."""


class Transport(Protocol):
    @property
    def site_names(self) -> Sequence[str]: ...

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        """Send a request to `site_names`, or to all sites if it is None."""

    def save_state(self) -> Sections:
        """Return the site state that the coordinator's checkpoint must hold."""

    def restore_state(self, saved: Sections) -> None: ...


class TransportDecorator:
    """Forwards everything to another transport. Subclasses override what they change."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner

    @property
    def site_names(self) -> Sequence[str]:
        return self._inner.site_names

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        return self._inner.send(query, sections, site_names)

    def save_state(self) -> Sections:
        return self._inner.save_state()

    def restore_state(self, saved: Sections) -> None:
        self._inner.restore_state(saved)


def is_empty_reply(reply: Section) -> bool:
    """Return True for the acknowledgment that a networked site sends when it has no reply."""
    return not (reply.metadata or reply.arrays)


class ResponderTracker(TransportDecorator):
    """Records the names of the sites that reply."""

    def __init__(self, inner: Transport, responders: set[str]) -> None:
        super().__init__(inner)
        self._responders = responders

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        return map(self._record_responder, self._inner.send(query, sections, site_names))

    def _record_responder(self, named_reply: tuple[str, Section]) -> tuple[str, Section]:
        if not is_empty_reply(named_reply[1]):
            self._responders.add(named_reply[0])
        return named_reply


class MeteredTransport(TransportDecorator):
    """Counts replies and their payload bytes, without the network's framing."""

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        self._site_indices = {
            name: index for index, name in enumerate(sorted(transport.site_names))
        }
        self._usage: dict[str, Array] = defaultdict(
            lambda: np.zeros((2, len(self._site_indices)), int)
        )
        """By query name, [2, sites]: the message counts and the byte counts."""

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        for name, reply in self._inner.send(query, sections, site_names):
            if not is_empty_reply(reply):  # An acknowledgment is not counted.
                if name not in self._site_indices:
                    self._add_late_site(name)
                usage, site_index = self._usage[query.name], self._site_indices[name]
                usage[0, site_index] += 1
                usage[1, site_index] += _count_reply_bytes(reply)
            yield name, reply

    def save_state(self) -> Sections:
        ledger = Section({"sites": list(self._site_indices)}, dict(self._usage))
        return self._inner.save_state() | {"ledger": ledger}

    def restore_state(self, saved: Sections) -> None:
        """Continue from the checkpoint's counts, so that repeated queries are counted once."""
        self._inner.restore_state(saved)
        ledger = saved["ledger"]
        self._site_indices = {
            name: index for index, name in enumerate(ledger.metadata["sites"] or self._site_indices)
        }
        self._usage.update(
            {query_name: counts.copy() for query_name, counts in ledger.arrays.items()}
        )

    def _add_late_site(self, name: str) -> None:
        self._site_indices[name] = len(self._site_indices)
        for query_name, counts in self._usage.items():
            self._usage[query_name] = np.pad(counts, ((0, 0), (0, 1)))

    def summarize_usage(self, queries: Mapping[str, Query]) -> Metrics:
        """Return the message and byte counts by query and by site."""
        messages, sizes = np.sum(list(self._usage.values()), axis=0).tolist()
        by_query = {
            query_name: {
                "description": queries[query_name].description,
                "messages": int(usage[0].sum()),
                "bytes": int(usage[1].sum()),
                "most_bytes_from_a_site": int(usage[1].max()),
            }
            for query_name, usage in self._usage.items()
        }
        by_site = {
            name: {"messages": messages[index], "bytes": sizes[index]}
            for name, index in self._site_indices.items()
        }
        return {"kinds": by_query, "sites": by_site}


def _count_reply_bytes(reply: Section) -> int:
    metadata_bytes = len(json.dumps(reply.metadata)) if reply.metadata else 0
    return metadata_bytes + sum(map(count_encoded_bytes, reply.arrays.values()))
