"""The two queries of the shared ranking, and the coordinator's use of them."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypedDict

import numpy as np
from pydantic import Field

from vedette.federation.coordinator import Federation
from vedette.federation.query import Breakdown, PerSite, Query, Unsupported, execute_per_site
from vedette.federation.reply_validation import (
    ReplyContext,
    ReplyFault,
    expect_arrays,
    expect_metadata,
)
from vedette.federation.request_validation import expect_sections
from vedette.federation.sensitive_sum import SensitiveSum, run_with_sensitive_sums
from vedette.federation.transport import ALL_SITES
from vedette.section import Arrays, Section
from vedette.storage.model_file import ModelFile
from vedette.traffic.ranking.indicators import parse_indicators, store_indicators
from vedette.traffic.ranking.votes import VOTE_UNITS, VOTES_SHAPE, store_votes
from vedette.traffic.triage.indicators import MAX_INDICATOR_COUNT, Indicator

if TYPE_CHECKING:
    from vedette.traffic.site import TrafficSite

_NOT_PRIVATE = Unsupported("verdicts are shared without noise", is_skippable=True)


class _IndicatorReply(TypedDict):
    indicators: Annotated[list[Indicator], Field(max_length=MAX_INDICATOR_COUNT)]


def _send_votes(site: TrafficSite, is_secure: bool) -> Section | None:
    votes = site.ranking.cast_votes(is_secure)
    return Section({}, {"votes": votes}) if is_secure or votes.any() else None


def _send_indicators(site: TrafficSite) -> Section | None:
    indicators = site.ranking.shared_indicators
    return Section({"indicators": list(map(asdict, indicators))}) if indicators else None


def _check_votes(arrays: Arrays, context: ReplyContext) -> ReplyFault | None:
    """A masked sum cannot be checked by site. Each site then limits the sum's effect."""
    votes = arrays["votes"]
    is_valid = context.site_name == ALL_SITES or 0 <= votes.min() <= votes.max() <= VOTE_UNITS
    return None if is_valid else ReplyFault.OUT_OF_RANGE


SUM_VERDICT_PATTERNS = SensitiveSum.declare(
    _send_votes,
    name="sum_verdict_patterns",
    description="The patterns of timing and size that were judged malicious or benign, with no "
    "address or name",
    validate_request=expect_sections(),
    validate_reply=expect_arrays(_check_votes, {"votes": VOTES_SHAPE}),
    aggregation=Breakdown(),
    privacy=_NOT_PRIVATE,
    requires=(),
    allows_no_reply=True,
)
SHARE_INDICATORS = Query(
    name="share_indicators",
    description="The attackers' addresses and names that an analyst chose to share",
    execute=execute_per_site(_send_indicators),
    validate_request=expect_sections(),
    validate_reply=expect_metadata(_IndicatorReply),
    aggregation=PerSite(redact=lambda reply: reply),
    privacy=_NOT_PRIVATE,
    requires=(),
    allows_no_reply=True,
)
RANKING_QUERIES = (*SUM_VERDICT_PATTERNS, SHARE_INDICATORS)


def add_shared_verdicts(federation: Federation, model_file: ModelFile) -> ModelFile:
    """Return the global model with the sum of the sites' votes, and with their indicators."""
    model_file = run_with_sensitive_sums(
        federation, True, partial(_add_votes, federation, model_file)
    )
    replies = federation.broadcast(SHARE_INDICATORS)
    sites = {
        name: reply.metadata["indicators"] for name, reply in replies.items() if reply.metadata
    }
    return store_indicators(model_file, parse_indicators(sites))


def _add_votes(federation: Federation, model_file: ModelFile, is_secure: bool) -> ModelFile:
    total = federation.aggregate(SUM_VERDICT_PATTERNS.get_query(is_secure))
    votes = np.clip(total.get("votes", 0), 0, VOTE_UNITS * len(federation.site_names))
    return store_votes(model_file, votes, is_secure) if votes.any() else model_file
