"""Integer encoding of IP addresses, and CIDR membership tests."""

import ipaddress
from collections.abc import Sequence
from socket import AF_INET, AF_INET6, inet_pton

import numpy as np
import polars as pl

from vedette.errors import ErrorCode, InputError
from vedette.kernels.jit import kernel
from vedette.section import Array
from vedette.traffic.string_dictionary import encode_dictionary

_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"
_SPACE, _DOT, _COLON = b" .:"


class CidrSet:
    """The union of CIDR blocks."""

    def __init__(self, cidrs: Sequence[str]) -> None:
        self._networks = np.array(list(map(_encode_cidr, cidrs)), np.uint64).reshape(-1, 2, 2)

    def __or__(self, other: CidrSet) -> CidrSet:
        union = CidrSet(())
        union._networks = np.concatenate([self._networks, other._networks])
        return union

    def contains_addresses(self, addresses: Array) -> Array:
        """Return a boolean mask over `addresses`, which are from `encode_addresses`."""
        is_member = np.zeros(len(addresses), np.bool_)
        high_words, low_words = np.ascontiguousarray(addresses.T)
        _mark_members(self._networks, high_words, low_words, is_member)
        return is_member


def encode_addresses(addresses: pl.Series) -> Array:
    """Convert validated address strings to uint64 [rows, 2], with IPv4 mapped into IPv6."""
    codes, addresses = encode_dictionary(addresses)
    words = np.zeros((len(addresses), 2), np.uint64)
    if len(addresses):
        text = addresses.str.join(" ").cast(pl.Binary).item() + b" "
        _parse_ipv4_addresses(np.frombuffer(text, np.uint8), words)
    if len(ipv6_rows := np.flatnonzero(words[:, 1] == 0)):
        packed = b"".join(map(_pack_address, addresses.gather(ipv6_rows).to_list()))
        words[ipv6_rows] = _convert_to_words(packed)
    return words.take(codes, axis=0)


def parse_cidr_list(cidrs: str | Sequence[str]) -> list[str]:
    """Validate and return CIDR blocks from one or more comma- or space-separated strings."""
    text = cidrs if isinstance(cidrs, str) else " ".join(map(str, cidrs))
    cidr_list = text.replace(",", " ").split()
    for cidr in cidr_list:
        _encode_cidr(cidr)
    return cidr_list


def is_multicast_or_broadcast(destinations: Array) -> Array:
    """Return a mask of multicast addresses and of IPv4 addresses that end in 255."""
    is_broadcast = (destinations[:, 0] == 0) & (destinations[:, 1] & 0xFF == 0xFF)
    return np.asarray(_MULTICAST.contains_addresses(destinations) | is_broadcast)


@kernel
def _parse_ipv4_addresses(text: Array, words: Array) -> None:
    """Write the low word of each space-terminated address in `text`, or 0 if it is IPv6."""
    row = 0
    value, octet, is_ipv4 = 0xFFFF, 0, True
    for character in text:
        if character == _SPACE:
            words[row, 1] = value << 8 | octet if is_ipv4 else 0
            row += 1
            value, octet, is_ipv4 = 0xFFFF, 0, True
        elif character == _DOT:
            value = value << 8 | octet
            octet = 0
        elif character == _COLON:
            is_ipv4 = False
        else:
            octet = 10 * octet + (character & 0xF)


@kernel
def _mark_members(networks: Array, high_words: Array, low_words: Array, is_member: Array) -> None:
    for network in networks:
        prefix = network[0, 0], network[0, 1]
        mask = network[1, 0], network[1, 1]
        for row in range(len(is_member)):
            matches_high_word = high_words[row] & mask[0] == prefix[0]
            is_member[row] |= matches_high_word & (low_words[row] & mask[1] == prefix[1])


def _convert_to_words(packed: bytes) -> Array:
    return np.frombuffer(packed, ">u8").astype(np.uint64).reshape(-1, 2)


def _pack_address(address: str) -> bytes:
    if ":" in address:
        return inet_pton(AF_INET6, address)
    return _IPV4_MAPPED_PREFIX + inet_pton(AF_INET, address)


def _encode_cidr(cidr: str) -> Array:
    """Return uint64 [2, 2]: the network address and the netmask."""
    try:
        # A network may be written as an interface's address, such as 10.0.0.5/24.
        network = ipaddress.ip_network(cidr.strip(), strict=False)
    except ValueError:
        raise InputError(
            f"{cidr!r} is not an IP address or a CIDR block such as 10.0.0.0/8.",
            ErrorCode.INVALID_OPTION,
        ) from None
    prefix = (_IPV4_MAPPED_PREFIX + network.network_address.packed)[-16:]
    return _convert_to_words(prefix + network.netmask.packed.rjust(16, b"\xff"))


_MULTICAST = CidrSet(("224.0.0.0/3", "ff00::/8"))
