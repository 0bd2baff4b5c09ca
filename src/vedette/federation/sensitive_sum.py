"""Sums that a site never sends in full without masks, because a term could be a single row."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from vedette.errors import ErrorCode, VedetteError
from vedette.federation.coordinator import Federation
from vedette.federation.query import Query, execute_per_site
from vedette.federation.site import Site
from vedette.section import Section


class SensitiveSum(NamedTuple):
    """Two queries for one sum. An algorithm lists both in its `queries`."""

    secure: Query
    """The exact sum, of which the coordinator sees no site's part."""
    suppressed: Query
    """Each site's part, without its classes and groups of under `MIN_ROWS_TO_DISCLOSE` rows."""

    @classmethod
    def declare(cls, function: Callable[..., Section | None], **fields: Any) -> Self:
        """`function` takes a site, `is_secure` and the sections. `fields` are those of `Query`."""

        def sum_without_masks(site: Site, **sections: Section) -> Section | None:
            if site.resources.has_spec:  # From then on, the splits are final.
                site = site.get_extension(Site.withhold_small_classes)
            return function(site, is_secure=False, **sections)

        query = Query(execute=execute_per_site(sum_without_masks), **fields)
        secure = replace(
            query,
            name=f"{query.name}_securely",
            description=f"{query.description} (by secure sum)",
            execute=execute_per_site(partial(function, is_secure=True)),
            requires_secure_sum=True,
        )
        return cls(secure, replace(query, omits_small_groups=True))

    def get_query(self, is_secure: bool) -> Query:
        return self.secure if is_secure else self.suppressed


def run_with_sensitive_sums[Result](
    federation: Federation, allows_secure_sum: bool, function: Callable[[bool], Result]
) -> Result:
    """Call `function(is_secure)`, and repeat it with False if too few sites remain to finish."""
    if federation.is_masked or federation.is_local:
        return function(True)
    if allows_secure_sum and federation.supports_secure_sum():
        try:
            return function(True)
        except VedetteError as error:
            if error.code != ErrorCode.NO_VALID_REPLY or federation.supports_secure_sum():
                raise
    return function(False)
