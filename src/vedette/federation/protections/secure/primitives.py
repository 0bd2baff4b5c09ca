"""Ring arithmetic, Shamir secret sharing, key agreement and masks.

Ring elements are integers modulo 2**128, in uint64 arrays whose first axis is (low word, high
word). A real number is one fixed-point element. The carry from its fraction into its integer part
is added while both are masked, so unmasking reveals the sum and not the sums of the two parts.
"""

import math
import secrets
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from vedette.errors import DivergedError
from vedette.federation.query import NoReply, PerSite, Query, WeightedMean
from vedette.section import Array, Arrays, Section

_FRACTION_SCALE = 2.0**64

FIELD_PRIME = 2**256 + 297
SECRET_BYTES, SHARE_BYTES = 32, 33

MIN_GROUP_SIZE, MAX_GROUP_SIZE = 3, 32
"""Sites in one sum. The cost is quadratic, so more sites are summed in several groups."""

KEY_BYTES, ENCRYPTED_SHARE_BYTES = 32, 2 * SHARE_BYTES + 16
_MAX_MAGNITUDE = 2.0**56
"""Of one site's value, so that a sum over `MAX_GROUP_SIZE` sites cannot overflow the ring."""

_REAL_PREFIX = "real "
_MIN_TOTAL_WEIGHT = 2.0**-30


class AgreementError(Exception):
    """The message is a clause that says why the site does not continue."""


def add_elements(left: Array, right: Array) -> Array:
    total = left + right
    total[1] += total[0] < left[0]
    return total


def negate_elements(elements: Array) -> Array:
    negated = -elements
    negated[1] -= elements[0] != 0
    return negated


def encode_fixed_point(values: Array) -> Array:
    """Round to multiples of 2**-64. Each magnitude must be below 2**63."""
    # Split the magnitude: 1 - abs(value) would round away a small negative value.
    fraction, integer = np.modf(np.abs(values, dtype=np.float64).ravel())
    magnitudes = np.array([np.rint(fraction * _FRACTION_SCALE), integer]).astype(np.uint64)
    elements = np.where(values.ravel() < 0, negate_elements(magnitudes), magnitudes)
    return elements.reshape(2, *values.shape)


def decode_fixed_point(elements: Array) -> Array:
    flat = elements.reshape(2, -1)
    is_negative = flat[1].view(np.int64) < 0
    low, high = np.where(is_negative, negate_elements(flat), flat)
    magnitudes = high + low / _FRACTION_SCALE
    values: Array = np.where(is_negative, -magnitudes, magnitudes)
    return values.reshape(elements.shape[1:])


def split_secret(secret: bytes, holder_count: int, threshold: int) -> list[bytes]:
    """Return one Shamir share per holder. Fewer than `threshold` reveal nothing about `secret`."""
    terms = [
        *(secrets.randbelow(FIELD_PRIME) for _ in range(threshold - 1)),
        int.from_bytes(secret),
    ]
    shares = []
    for point in range(1, holder_count + 1):
        value = 0
        for term in terms:
            value = value * point + term
        shares.append((value % FIELD_PRIME).to_bytes(SHARE_BYTES))
    return shares


def compute_lagrange_coefficients(holder_indices: Sequence[int]) -> list[int]:
    """Return the weight of each of these holders' shares in `reconstruct_secret`."""
    coefficients = []
    for index in holder_indices:
        others = [other for other in holder_indices if other != index]
        denominator = math.prod(other - index for other in others)
        numerator = math.prod(other + 1 for other in others)
        coefficients.append(numerator * pow(denominator, -1, FIELD_PRIME) % FIELD_PRIME)
    return coefficients


def reconstruct_secret(shares: Sequence[bytes], coefficients: Sequence[int]) -> bytes:
    terms = (
        int.from_bytes(share) * coefficient
        for share, coefficient in zip(shares, coefficients, strict=True)
    )
    return (sum(terms) % FIELD_PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


def is_maskable(query: Query) -> bool:
    return not isinstance(query.aggregation, NoReply | PerSite)


def count_groups(site_count: int) -> int:
    return math.ceil(site_count / MAX_GROUP_SIZE)


def get_share_threshold(site_count: int) -> int:
    """Return the number of sites needed to unmask a sum, which is a majority."""
    return site_count // 2 + 1


def derive_shared_key(private_key: X25519PrivateKey, peer_public_key: Array) -> bytes:
    try:
        shared = private_key.exchange(X25519PublicKey.from_public_bytes(peer_public_key.tobytes()))
    except ValueError:
        raise AgreementError("a site's key is not a valid X25519 key") from None
    return HKDF(SHA256(), KEY_BYTES, None, b"vedette secure aggregation").derive(shared)


def expand_seed(seed: bytes, element_count: int) -> Array:
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(stream.update(bytes(16 * element_count)), "<u8").reshape(2, -1)


def compute_pairwise_mask(seed: bytes, index: int, other_index: int, element_count: int) -> Array:
    """The mask that the site at `index` adds and the site at `other_index` subtracts."""
    mask = expand_seed(seed, element_count)
    return mask if index < other_index else negate_elements(mask)


def words_to_elements(words: Arrays) -> Array:
    """Concatenate a reply's arrays as ring elements. An integer is an element's low word."""
    parts = [
        array.reshape(2, -1)
        if name.startswith(_REAL_PREFIX)
        else np.stack([array.ravel(), np.zeros(array.size, np.int64)])
        for name, array in sorted(words.items())
    ]
    return np.concatenate(parts, axis=1).view(np.uint64)


def elements_to_words(elements: Array, template: Arrays) -> Arrays:
    """Invert `words_to_elements`. Integers wrap modulo 2**64, so their high words are omitted."""
    words, start = {}, 0
    for name, array in sorted(template.items()):
        word_count = 2 if name.startswith(_REAL_PREFIX) else 1
        end = start + array.size // word_count
        words[name] = elements[:word_count, start:end].astype(np.int64).reshape(array.shape)
        start = end
    return words


@np.errstate(all="ignore")
def encode_reply(query: Query, reply: Section) -> Arrays:
    """Return additive int64 words. Their site count also verifies the unmasking."""
    arrays = reply.arrays
    if isinstance(query.aggregation, WeightedMean):
        weight = np.exp([reply.metadata["log_weight"]])
        arrays = {name: weight * array for name, array in arrays.items()}
        arrays |= {"weight": weight, "loss": weight * reply.metadata["loss"]}
    words = {"sites": np.ones(1, np.int64)}
    for name, values in arrays.items():
        if values.dtype.kind != "f":
            words[name] = values.astype(np.int64)
            continue
        if not (np.abs(values) < _MAX_MAGNITUDE).all():
            raise DivergedError(
                f"A site's {name!r} is not finite or is over {_MAX_MAGNITUDE:.0e}, which a "
                "secure sum cannot hold. Lower the strategy's learning rate or exponent, or use "
                "the default strategy."
            )
        words[_REAL_PREFIX + name] = encode_fixed_point(values).view(np.int64)
    return words


def decode_words(words: Arrays) -> Arrays:
    return {
        name.removeprefix(_REAL_PREFIX): decode_fixed_point(array.view(np.uint64))
        if name.startswith(_REAL_PREFIX)
        else array
        for name, array in words.items()
    }


def build_aggregate_reply(query: Query, total: Arrays) -> Section:
    """Return the reply that one site with all the rows would have sent."""
    site_count = int(total.pop("sites")[0])
    if not isinstance(query.aggregation, WeightedMean):
        return Section({}, total)
    weight, loss = (float(total.pop(name)[0]) for name in ("weight", "loss"))
    if weight < _MIN_TOTAL_WEIGHT:
        raise DivergedError(
            f"The sites' weights sum to {weight:.0e}, too small for a secure sum to divide by. "
            "Lower the strategy's exponent, or use the default strategy."
        )
    metadata = {"log_weight": math.log(weight), "loss": loss / weight, "sites": site_count}
    return Section(
        metadata, {name: (array / weight).astype(np.float32) for name, array in total.items()}
    )
