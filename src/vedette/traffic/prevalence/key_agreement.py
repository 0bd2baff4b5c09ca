"""Agrees on the sketch's key among the sites, through a coordinator that only relays messages.

Each site signs an ephemeral X25519 key and a commitment to a secret with its certificate's key.
Once the roster is fixed, it encrypts the secret for each other site. The key is the hash of all the
secrets, so no site can choose one under which its domain collides with popular ones.
"""

import json
import os
from collections.abc import Sequence
from hashlib import blake2b, sha256
from typing import Annotated, NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import Field

from vedette.federation.protections.secure.identity import Signature, SiteIdentity
from vedette.federation.protections.secure.primitives import (
    KEY_BYTES,
    MAX_GROUP_SIZE,
    SECRET_BYTES,
    AgreementError,
    derive_shared_key,
)
from vedette.section import Array
from vedette.traffic.prevalence.sketch import get_capacity
from vedette.traffic.prevalence.table import MIN_SITE_COUNT

_CAPACITY_BYTES, _TAG_BYTES = 4, 16
CIPHERTEXT_BYTES = SECRET_BYTES + _CAPACITY_BYTES + _TAG_BYTES

_HexDigest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class KeyOffer(Signature):
    public_key: _HexDigest
    commitment: _HexDigest


class SketchParameters(NamedTuple):
    key: bytes
    total_capacity: int


class KeyAgreement:
    """One site's part in one agreement. Nothing here is stored or reused."""

    def __init__(self, identity: SiteIdentity, capacity: int) -> None:
        self._identity = identity
        self._private_key = X25519PrivateKey.generate()
        self._secret = os.urandom(SECRET_BYTES) + capacity.to_bytes(_CAPACITY_BYTES)
        public_key = self._private_key.public_key().public_bytes_raw().hex()
        commitment = sha256(self._secret).hexdigest()
        signature = identity.sign_message(_encode_offer(public_key, commitment))
        self.offer = KeyOffer(public_key=public_key, commitment=commitment, **signature)

    def encrypt_secret(self, roster: Sequence[KeyOffer]) -> Array:
        """Verify `roster`, and return one ciphertext for each of its sites."""
        if self.offer not in roster or not MIN_SITE_COUNT <= len(roster) <= MAX_GROUP_SIZE:
            raise AgreementError(f"the roster of {len(roster)} sites is invalid")
        self._roster, self.index = roster, roster.index(self.offer)
        messages = [_encode_offer(offer["public_key"], offer["commitment"]) for offer in roster]
        self.site_identities = self._identity.verify_roster(messages, roster)
        # Sites that were shown different rosters derive different keys, and cannot continue.
        roster_digest = sha256(json.dumps(roster, sort_keys=True).encode()).digest()
        keys = [self._derive_pair_key(offer, roster_digest) for offer in roster]
        self._ciphers = [AESGCM(key[:KEY_BYTES]) for key in keys]
        self.pair_keys = {
            index: key[KEY_BYTES:] for index, key in enumerate(keys) if index != self.index
        }
        nonce = self.index.to_bytes(12)
        ciphertexts = [cipher.encrypt(nonce, self._secret, None) for cipher in self._ciphers]
        return np.frombuffer(b"".join(ciphertexts), np.uint8).reshape(len(roster), -1)

    def decrypt_sketch_parameters(self, ciphertexts: Array) -> SketchParameters:
        """Decrypt each site's secret, and combine them into the sketch's key and capacity.

        `ciphertexts` is [sender, receiver, bytes].
        """
        if ciphertexts.shape != (len(self._roster), len(self._roster), CIPHERTEXT_BYTES):
            raise AgreementError("the secrets do not match the roster")
        digest, total_capacity = sha256(), 0
        for index, (offer, cipher) in enumerate(zip(self._roster, self._ciphers, strict=True)):
            ciphertext = ciphertexts[index, self.index].tobytes()
            try:
                secret = cipher.decrypt(index.to_bytes(12), ciphertext, None)
            except InvalidTag:
                secret = b""
            if not secret or sha256(secret).hexdigest() != offer["commitment"]:
                raise AgreementError(f"the secret of {self.site_identities[index]!r} is invalid")
            digest.update(secret)
            total_capacity += get_capacity(int.from_bytes(secret[SECRET_BYTES:]))
        return SketchParameters(digest.digest(), total_capacity)

    def _derive_pair_key(self, offer: KeyOffer, roster_digest: bytes) -> bytes:
        """Return an encryption key followed by a mask key."""
        public_key = np.frombuffer(bytes.fromhex(offer["public_key"]), np.uint8)
        shared_key = derive_shared_key(self._private_key, public_key)
        return blake2b(roster_digest, key=shared_key, digest_size=2 * KEY_BYTES).digest()


def _encode_offer(public_key: str, commitment: str) -> bytes:
    return f"vedette prevalence offer {public_key} {commitment}".encode()
