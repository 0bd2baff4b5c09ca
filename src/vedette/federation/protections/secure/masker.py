"""The site's side of secure aggregation. A step that is out of order or unsafe gets no reply."""

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from vedette.federation.protections.secure import primitives
from vedette.federation.protections.secure.primitives import (
    MAX_GROUP_SIZE,
    MIN_GROUP_SIZE,
    SHARE_BYTES,
    AgreementError,
    get_share_threshold,
)
from vedette.federation.query import PerSite, Public, Query, execute_per_site
from vedette.federation.reply_validation import ReplyContext, ReplyFault, check_shapes
from vedette.federation.request_validation import (
    RequestContext,
    RequestValidator,
    expect_sections,
    require_valid,
)
from vedette.federation.site import Site
from vedette.progress import logger
from vedette.section import Array, Section, Sections

if TYPE_CHECKING:
    from vedette.federation.protections.secure.identity import SiteIdentity


class Masker:
    """Runs each step once per set of keys. The keys are never stored or reused."""

    def __init__(self, site: Site) -> None:
        self.identity: SiteIdentity | None = None
        """Signs the site's keys and verifies the others'. A simulated site has none."""
        self._next_step = ""
        self._warn_once = cache(logger.warning)

    def offer_keys(self) -> Section:
        """Start a new sum, and return the public encryption key and mask key, signed."""
        self._encryption_key = X25519PrivateKey.generate()
        self._mask_key = X25519PrivateKey.generate()
        self._seed, self._next_step = os.urandom(primitives.SECRET_BYTES), "share_secrets"
        public_keys = [
            key.public_key().public_bytes_raw() for key in (self._encryption_key, self._mask_key)
        ]
        self._own_public_keys = _to_byte_array(public_keys)
        message = _encode_offer(self._own_public_keys)
        signature = dict(self.identity.sign_message(message)) if self.identity else {}
        return Section(signature, {"keys": self._own_public_keys})

    def share_secrets(self, group: Section) -> Section | None:
        """Return shares of the seed and the mask key, encrypted for each site of `group`."""
        self._group_keys = keys = group.arrays["keys"]
        if (
            not self._consume_step("share_secrets")
            or not MIN_GROUP_SIZE <= len(keys) <= MAX_GROUP_SIZE
        ):
            return None
        own_indices = np.flatnonzero((keys == self._own_public_keys).all(axis=(1, 2)))
        if len(own_indices) != 1:
            return None
        try:
            if self.identity:
                signatures = group.metadata.get("signatures", ())
                self.identity.verify_roster(list(map(_encode_offer, keys)), signatures)
            self._ciphers = [
                AESGCM(primitives.derive_shared_key(self._encryption_key, key))
                for key in keys[:, 0]
            ]
            self._pairwise_seeds = [
                primitives.derive_shared_key(self._mask_key, key) for key in keys[:, 1]
            ]
        except AgreementError as error:
            self._warn_once(f"This site does not take part in a secure sum: {error}.")
            return None
        self._index, self._next_step = int(own_indices[0]), "mask"
        secrets = self._seed, self._mask_key.private_bytes_raw()
        seed_shares, key_shares = (
            primitives.split_secret(secret, len(keys), get_share_threshold(len(keys)))
            for secret in secrets
        )
        encrypted = [
            cipher.encrypt(
                _create_nonce(self._index, index), seed_shares[index] + key_shares[index], None
            )
            for index, cipher in enumerate(self._ciphers)
        ]
        return Section({}, {"sealed": _to_byte_array(encrypted)})

    def accept_shares(self, shares: Section) -> bool:
        """Return True if a majority, with this site, sent authentic shares and so will mask too."""
        if not self._consume_step("mask"):
            return False
        senders = zip(
            shares.metadata["senders"], shares.arrays["sealed"][:, self._index], strict=True
        )
        try:
            self._shares = {
                index: self._ciphers[index].decrypt(
                    _create_nonce(index, self._index), encrypted.tobytes(), None
                )
                for index, encrypted in senders
            }
        except InvalidTag:
            return False
        threshold = get_share_threshold(len(self._group_keys))
        return self._index in self._shares and len(self._shares) >= threshold

    def mask_reply(self, query: Query, reply: Section) -> Section:
        """Add the self mask and the pairwise masks. Call it only after `accept_shares`."""
        words = primitives.encode_reply(query, reply)
        elements = primitives.words_to_elements(words)
        element_count = elements.shape[1]
        elements = primitives.add_elements(
            elements, primitives.expand_seed(self._seed, element_count)
        )
        for other_index in self._shares.keys() - {self._index}:
            mask = primitives.compute_pairwise_mask(
                self._pairwise_seeds[other_index], self._index, other_index, element_count
            )
            elements = primitives.add_elements(elements, mask)
        self._next_step = "unmask"
        return Section({}, primitives.elements_to_words(elements, words))

    def reveal_shares(self, heard: Section) -> Section | None:
        """Reveal one share for each site, never both: together they would unmask that site."""
        if not self._consume_step("unmask"):
            return None
        responders = self._shares.keys() & heard.metadata["places"]
        if self._index not in responders or len(responders) < get_share_threshold(
            len(self._group_keys)
        ):
            return None
        revealed = [
            share_pair[:SHARE_BYTES] if index in responders else share_pair[SHARE_BYTES:]
            for index, share_pair in self._shares.items()
        ]
        return Section({}, {"shares": _to_byte_array(revealed)})

    def _consume_step(self, step: str) -> bool:
        expected_step, self._next_step = self._next_step, ""
        return expected_step == step


def _encode_offer(public_keys: Array) -> bytes:
    return b"vedette secure sum offer " + public_keys.tobytes()


def _create_nonce(sender: int, receiver: int) -> bytes:
    return sender.to_bytes(6) + receiver.to_bytes(6)


def _to_byte_array(rows: list[bytes]) -> Array:
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)


def _declare_step(
    name: str,
    description: str,
    step: Callable[..., Section | None],
    validate_request: RequestValidator,
    reply_key: str,
    get_reply_shape: Callable[[Sections], tuple[int, int]],
) -> Query:
    """Declare a protocol step. `Masker` itself enforces the order of the steps."""

    def validate_reply(reply: Section, context: ReplyContext) -> ReplyFault | None:
        return check_shapes(reply.arrays, {reply_key: get_reply_shape(context.request)}, np.uint8)

    return Query(
        name=name,
        description=description,
        execute=execute_per_site(
            lambda site, **sections: step(site.get_extension(Masker), **sections)
        ),
        validate_request=validate_request,
        validate_reply=validate_reply,
        aggregation=PerSite(redact=lambda reply: reply),
        privacy=Public(),
        requires=(),
        is_opaque=True,
    )


def _validate_group(context: RequestContext, group: Section) -> None:
    keys = group.arrays["keys"]
    require_valid(
        keys.dtype == np.uint8 and keys.shape[1:] == (2, primitives.KEY_BYTES),
        "its keys are invalid",
    )
    require_valid(type(group.metadata.get("signatures", [])) is list, "its signatures are invalid")


def _validate_responders(context: RequestContext, responders: Section) -> None:
    require_valid(
        all(type(index) is int for index in responders.metadata["places"]), "its sites are invalid"
    )


OFFER_KEYS = _declare_step(
    "offer_keys",
    "Signed public keys, for masking",
    Masker.offer_keys,
    expect_sections(),
    "keys",
    lambda request: (2, primitives.KEY_BYTES),
)
SHARE_SECRETS = _declare_step(
    "share_secrets",
    "Shares of the site's masking secrets, encrypted for the other sites",
    Masker.share_secrets,
    expect_sections(group=_validate_group),
    "sealed",
    lambda request: (len(request["group"].arrays["keys"]), primitives.ENCRYPTED_SHARE_BYTES),
)
UNMASK = _declare_step(
    "unmask",
    "The secret shares that remove the masks from a sum",
    Masker.reveal_shares,
    expect_sections(heard=_validate_responders),
    "shares",
    lambda request: (request["heard"].metadata["sender_count"], SHARE_BYTES),
)
HANDSHAKE_QUERIES = (OFFER_KEYS, SHARE_SECRETS, UNMASK)
