"""Secure aggregation as a `Protection`, with its masking and unmasking transports."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from vedette.federation.protections.base import Protection, reject_conflicts
from vedette.federation.protections.robust.rules import ROBUST_RULES
from vedette.federation.protections.robust.site_weights import ReportedCounts
from vedette.federation.protections.sampling.roster import is_sampled
from vedette.federation.protections.secure import primitives
from vedette.federation.protections.secure.masker import (
    HANDSHAKE_QUERIES,
    OFFER_KEYS,
    SHARE_SECRETS,
    UNMASK,
    Masker,
)
from vedette.federation.protections.secure.primitives import (
    MIN_GROUP_SIZE,
    get_share_threshold,
    is_maskable,
)
from vedette.federation.query import PerSite, Query, Replies
from vedette.federation.reply_validation import ReplyContext, get_signature
from vedette.federation.site import Site
from vedette.federation.transport import ALL_SITES, Transport, TransportDecorator
from vedette.progress import logger
from vedette.section import Array, Arrays, Section, Sections, sum_sections


class _DropoutError(Exception):
    """These sites offered keys, and are missing from a sum that needs every site."""

    def __init__(self, site_names: Collection[str]) -> None:
        self.site_names = site_names


class UnmaskingTransport(TransportDecorator):
    """The coordinator's half. It yields the sum, or nothing if too few sites responded."""

    def __init__(self, inner: Transport, reported_counts: ReportedCounts) -> None:
        super().__init__(inner)
        self._reported, self._roster = reported_counts, reported_counts.roster

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        if not primitives.is_maskable(query):
            return self._inner.send(query, sections, site_names)
        requested = names = list(self.site_names if site_names is None else site_names)
        while len(offers := self._run_step(OFFER_KEYS, {}, names)) >= MIN_GROUP_SIZE:
            self._roster.record_responders(requested, offers)
            if len(offers) < len(requested) and not query.allows_dropout:
                break
            sample = self._select_sample(query, requested)
            try:
                return self._sum_groups(query, sections | sample, offers)
            except _DropoutError as error:
                names = [name for name in offers if name not in error.site_names]
        return iter(())

    def _select_sample(self, query: Query, site_names: Sequence[str]) -> Sections:
        return self._roster.select_sample(self.site_names, site_names) if is_sampled(query) else {}

    def _sum_groups(self, query: Query, sections: Sections, offers: dict[str, Section]) -> Replies:
        group_count = primitives.count_groups(len(offers))
        total: Arrays = {}
        for index in range(group_count):
            group = dict(islice(offers.items(), index, None, group_count))
            group_sum = self._sum_group(query, sections, group)
            if not (group_sum or query.allows_dropout):
                return iter(())
            total = sum_sections([Section({}, total), Section({}, group_sum)])
        return iter([(ALL_SITES, primitives.build_aggregate_reply(query, total))] if total else [])

    def _sum_group(self, query: Query, sections: Sections, offers: dict[str, Section]) -> Arrays:
        """Run the protocol with one group, and return its sum, or nothing if it fails."""
        indices = {name: index for index, name in enumerate(offers)}
        keys = _stack_arrays(offers, "keys")
        threshold = get_share_threshold(len(keys))

        group = Section(
            {"signatures": [offer.metadata for offer in offers.values()]}, {"keys": keys}
        )
        encrypted = self._run_step(SHARE_SECRETS, {"group": group}, [*indices])
        self._check_dropouts(query, offers.keys(), encrypted.keys())
        if len(encrypted) < threshold:
            return {}
        senders = [indices[name] for name in encrypted]

        shares = Section({"senders": senders}, {"sealed": _stack_arrays(encrypted, "sealed")})
        masked = self._collect_masked_replies(query, sections | {"shares": shares}, [*encrypted])
        self._check_dropouts(query, offers.keys(), masked.keys())
        if len(masked) < threshold:
            return {}
        responders = sorted(indices[name] for name in masked)

        self._roster.record_sum(self.site_names)
        unmask_request = Section({"places": responders, "sender_count": len(senders)})
        revealed = self._run_step(UNMASK, {"heard": unmask_request}, [*masked])
        if len(revealed) < threshold:
            return {}
        coefficients = primitives.compute_lagrange_coefficients(
            [indices[name] for name in revealed]
        )
        revealed_shares = _stack_arrays(revealed, "shares")
        secrets = {
            sender: primitives.reconstruct_secret(
                [site_shares[row].tobytes() for site_shares in revealed_shares], coefficients
            )
            for row, sender in enumerate(senders)
        }

        total = _unmask_sum([reply.arrays for reply in masked.values()], secrets, responders, keys)
        if total["sites"].tolist() != [len(responders)]:
            logger.warning(f"Unmasking failed for a sum of {query.name!r}, so it was dropped.")
            return {}
        return primitives.decode_words(total)

    def _check_dropouts(self, query: Query, group: Set[str], responders: Set[str]) -> None:
        """Raise `_DropoutError` if a site is missing, and the others' sum must not be unmasked."""
        needs_every_site = self._roster.is_enabled and (query.summary or query.requires_secure_sum)
        if group - responders and (needs_every_site or not query.allows_dropout):
            raise _DropoutError(group - responders)

    def _run_step(self, step: Query, sections: Sections, sites: list[str]) -> dict[str, Section]:
        """Return each valid reply, in the order of the sites' names."""
        replies = sorted(self._inner.send(step, sections, sites), key=lambda pair: pair[0])
        return {
            name: reply
            for name, reply in replies
            if not step.validate_reply(reply, ReplyContext(name, sections, self._reported))
        }

    def _collect_masked_replies(
        self, query: Query, sections: Sections, sites: list[str]
    ) -> dict[str, Section]:
        """Treat a site whose shapes differ from the majority's as having dropped out."""
        replies = {
            name: reply
            for name, reply in self._inner.send(query, sections, sites)
            if "sites" in reply.arrays
            and all(array.dtype == np.int64 for array in reply.arrays.values())
        }
        signatures = {name: get_signature(reply.arrays) for name, reply in replies.items()}
        majority = [signature for signature, _ in Counter(signatures.values()).most_common(1)]
        return {name: reply for name, reply in replies.items() if signatures[name] in majority}


class SecureAggregation(Protection):
    masks_replies = True
    min_site_count = MIN_GROUP_SIZE
    queries = HANDSHAKE_QUERIES
    request_sections = frozenset({"shares"})

    def check_support(self, queries: Collection[Query], site_count: int | None) -> None:
        settings, strategy = self.settings, self.settings.create_strategy()
        rule = settings.aggregate
        conflicts = {
            f"--strategy {settings.strategy} needs each site's update": (
                strategy.requires_individual_updates
            ),
            f"--aggregate {rule} needs each site's update": rule in ROBUST_RULES,
            "sampling by size needs each site's row count": strategy.sampling == "size",
        }
        if site_count is not None:
            sampled_count = strategy.get_sample_size(site_count)
            reason = f"a sum needs three sites to hide each, and a round would have {sampled_count}"
            conflicts[reason] = sampled_count < MIN_GROUP_SIZE
        for query in queries:
            is_unmaskable = isinstance(query.aggregation, PerSite) and not query.aggregation.redact
            conflicts[f"the replies to {query.name!r} cannot be summed"] = is_unmaskable
        reject_conflicts("--secure-aggregation", conflicts)

    def wrap_sites(self, transport: Transport, sites: Sequence[Site]) -> Transport:
        return MaskingTransport(transport, sites)

    def wrap_coordinator(self, transport: Transport, reported_counts: ReportedCounts) -> Transport:
        return UnmaskingTransport(transport, reported_counts)

    def get_metrics(self) -> dict[str, Any]:
        return {"secure_aggregation": True}

    def describe_result(self, metrics: Mapping[str, Any]) -> Iterator[str]:
        yield (
            "Secure aggregation showed the coordinator only sums, so no site's updates were "
            "validated or clipped, and there are no per-site metrics."
        )


class MaskingTransport(TransportDecorator):
    """Masks every reply that can be summed, and redacts the others."""

    def __init__(self, inner: Transport, sites: Sequence[Site]) -> None:
        super().__init__(inner)
        self._maskers = {site.name: site.get_extension(Masker) for site in sites}

    def send(
        self, query: Query, sections: Sections, site_names: Sequence[str] | None = None
    ) -> Replies:
        if is_maskable(query):
            names = self.site_names if site_names is None else site_names
            return self._send_masked(query, sections, names)
        replies = self._inner.send(query, sections, site_names)
        if not isinstance(query.aggregation, PerSite):
            return replies
        redact = query.aggregation.redact
        return ((name, redact(reply)) for name, reply in replies if redact)

    def _send_masked(self, query: Query, sections: Sections, names: Sequence[str]) -> Replies:
        request = dict(sections)
        shares = request.pop("shares", None)
        ready = {name for name in names if shares and self._maskers[name].accept_shares(shares)}
        # A site that is catching up must still update its state, but sends no reply.
        executing = [name for name in names if name in ready or query.replay_on_reconnect]
        for name, reply in self._inner.send(query, request, executing):
            if name in ready:
                yield name, self._maskers[name].mask_reply(query, reply)


def _stack_arrays(replies: Mapping[str, Section], key: str) -> Array:
    return np.array([reply.arrays[key] for reply in replies.values()])


def _unmask_sum(
    replies: Sequence[Arrays], secrets: Mapping[int, bytes], responders: Sequence[int], keys: Array
) -> Arrays:
    """`secrets` has each responder's seed, and the mask key of each site that dropped out."""
    elements = reduce(primitives.add_elements, map(primitives.words_to_elements, replies))
    element_count = elements.shape[1]
    for sender, secret in secrets.items():
        if sender in responders:
            mask = primitives.expand_seed(secret, element_count)
            elements = primitives.add_elements(elements, primitives.negate_elements(mask))
            continue
        key = X25519PrivateKey.from_private_bytes(secret)
        for other in responders:  # Add the pairwise masks that the missing site would have added.
            seed = primitives.derive_shared_key(key, keys[other, 1])
            mask = primitives.compute_pairwise_mask(seed, sender, other, element_count)
            elements = primitives.add_elements(elements, mask)
    return primitives.elements_to_words(elements, replies[0])
