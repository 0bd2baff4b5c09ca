"""Searches bytes for the addresses and domains of synthetic logs, in every likely encoding."""

import hashlib
import socket

import numpy as np
import polars as pl

from vedette.traffic.detectors.state_table import hash_strings
from vedette.traffic.features.addresses import encode_addresses
from vedette.traffic.features.hash_table import hash_rows
from vedette.traffic.names import get_registered_domain

PREFIX_BYTES = 8
"""An encoding that is shorter would occur by chance in masked messages."""


def list_identifier_encodings(sites):
    """Return each address, name and registered domain as text, packed, and as unkeyed hashes."""
    addresses, names = set(), set()
    for telemetry in sites.values():
        addresses |= {*telemetry.flows["src_ip"], *telemetry.flows["dest_ip"]}
        names |= {*telemetry.events["dns"]["query"], *telemetry.events["ssl"]["server_name"]}
    names |= set(map(get_registered_domain, names))
    identifiers = [*addresses, *names]
    packed_addresses = list(map(socket.inet_aton, addresses))
    texts = [identifier.encode() for identifier in identifiers]
    dns_names = [
        b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
        for name in names
    ]
    wide_texts = [
        text.encode(codec) for text in identifiers for codec in ("utf-16-le", "utf-32-le")
    ]
    address_words = encode_addresses(pl.Series(list(addresses)))
    numbers = [int.from_bytes(packed) for packed in packed_addresses]
    words = [
        *(np.array(number, dtype).tobytes() for number in numbers for dtype in ("i8", "f8")),
        *map(np.uint64.tobytes, address_words[:, 1]),
        *map(np.uint64.tobytes, hash_rows(address_words)),
        *map(np.uint64.tobytes, hash_strings(pl.Series(identifiers))),
    ]
    for content in (*texts, *packed_addresses, *dns_names):
        algorithms = "md5", "sha1", "sha256", "sha512", "blake2b", "blake2s"
        words += [hashlib.new(name, content).digest()[:PREFIX_BYTES] for name in algorithms]
        words += [hashlib.blake2b(content, digest_size=size).digest() for size in (8, 16)]
    binary_forms = [*packed_addresses, *words]
    binary_forms += [content[::-1] for content in binary_forms]
    hex_forms = [content.hex().encode() for content in words]
    decimal_forms = [b"%d" % number for number in numbers]
    return [*texts, *dns_names, *wide_texts, *binary_forms, *hex_forms, *decimal_forms]


def find_encodings(encodings, content):
    """Return those of `encodings` that occur in `content`."""
    prefixes = {
        encoding: int.from_bytes(encoding[:PREFIX_BYTES], "little")
        for encoding in encodings
        if len(encoding) >= PREFIX_BYTES
    }
    # One pass over every 8-byte window, instead of one pass for each encoding.
    window_count = max(len(content) - PREFIX_BYTES + 1, 0)
    windows = pl.Series(np.ndarray(window_count, "<u8", content, strides=(1,)).copy())
    is_match = windows.is_in(pl.Series(list(prefixes.values()), dtype=pl.UInt64).implode())
    matches = set(windows.filter(is_match).unique())
    return [
        encoding
        for encoding in encodings
        if (encoding not in prefixes or prefixes[encoding] in matches) and encoding in content
    ]
