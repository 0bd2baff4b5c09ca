"""A log's column of server names, dictionary-encoded so that a repeated name is analyzed once."""

from typing import NamedTuple

import polars as pl

from vedette.section import Array
from vedette.traffic.detectors.state_table import hash_strings
from vedette.traffic.names import get_registered_domain, is_address_literal, is_domain_name
from vedette.traffic.string_dictionary import encode_dictionary


class EncodedNames(NamedTuple):
    codes: Array
    """For each event, its index in the other fields."""
    values: pl.DataFrame
    """`name`, which is null unless it is a domain name, its registered `domain`, `is_address`."""
    name_keys: Array
    """This and `domain_keys` are from `hash_strings`, and so 0 for null."""
    domain_keys: Array

    def evaluate_expression(self, expression: pl.Expr) -> Array:
        """Return each event's result of an expression on the columns of `values`."""
        return self.values.select(expression).to_series().to_numpy().take(self.codes)


def encode_names(column: pl.Series) -> EncodedNames:
    codes, strings = encode_dictionary(column)
    text = pl.first()
    values = strings.to_frame().select(
        name=pl.when(is_domain_name(text)).then(text), is_address=is_address_literal(text)
    )
    names = values["name"]
    domains = [name and get_registered_domain(name) for name in names.to_list()]
    values = values.hstack([pl.Series("domain", domains, pl.String)])
    return EncodedNames(codes, values, hash_strings(names), hash_strings(values["domain"]))
