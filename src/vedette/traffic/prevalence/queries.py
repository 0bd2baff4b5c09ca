"""The protocol's queries, in order. They have their own masks, whatever the run's protections."""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import TypeAdapter, ValidationError

from vedette.errors import BadMessageError
from vedette.federation.protections.secure.primitives import SECRET_BYTES
from vedette.federation.query import NoReply, PerSite, Query, Unsupported, execute_per_site
from vedette.federation.reply_validation import (
    ReplyContext,
    ReplyFault,
    ReplyValidator,
    expect_empty_reply,
    expect_metadata,
)
from vedette.federation.request_validation import (
    RequestContext,
    SectionValidator,
    expect_sections,
    require_valid,
)
from vedette.section import Section
from vedette.traffic.prevalence.key_agreement import CIPHERTEXT_BYTES, KeyOffer
from vedette.traffic.prevalence.verified_sum import MIN_POINT, PRIME, PROOF_LENGTH, ROW_COUNT

if TYPE_CHECKING:
    from vedette.traffic.site import TrafficSite

_ROSTER_ADAPTER = TypeAdapter(list[KeyOffer])


def _has_array(section: Section, name: str, dtype: type, *shape: int | None) -> bool:
    """Return True if `name` is the only array. None in `shape` matches any positive length."""
    if section.arrays.keys() != {name}:
        return False
    values = section.arrays[name]
    return (
        values.dtype == dtype
        and values.size > 0
        and values.ndim == len(shape)
        and all(length in (None, values.shape[axis]) for axis, length in enumerate(shape))
    )


def _expect_array_reply(name: str, dtype: type, *shape: int | None) -> ReplyValidator:
    def validate_reply(reply: Section, context: ReplyContext) -> ReplyFault | None:
        return None if _has_array(reply, name, dtype, *shape) else ReplyFault.INVALID_SHAPE

    return validate_reply


def _expect_bytes(name: str, *shape: int | None) -> SectionValidator:
    def validate_section(context: RequestContext, section: Section) -> None:
        require_valid(_has_array(section, name, np.uint8, *shape), f"its {name!r} is invalid")

    return validate_section


def _validate_roster(context: RequestContext, roster: Section) -> None:
    try:
        _ROSTER_ADAPTER.validate_python(roster.metadata.get("offers"), strict=True)
    except ValidationError:
        raise BadMessageError("its roster is invalid") from None


def _validate_challenge(context: RequestContext, challenge: Section) -> None:
    point = challenge.metadata.get("point")
    is_valid = type(point) is int and MIN_POINT <= point < PRIME
    require_valid(is_valid, f"its point is not an integer from {MIN_POINT} to {PRIME - 1}")


def _execute_step(site: TrafficSite, **sections: Section) -> Section | None:
    """Every step but the first has one section. A site that takes no part sends nothing."""
    if not (participant := site.prevalence):
        return None
    if not sections:
        return participant.offer_key()
    ((name, section),) = sections.items()
    return participant.answer_step(name, section)


def _declare_step(
    name: str, description: str, validate_reply: ReplyValidator, **validators: SectionValidator
) -> Query:
    """`PrevalenceParticipant` itself enforces the order of the steps."""
    has_reply = validate_reply is not expect_empty_reply
    return Query(
        name=name,
        description=description,
        execute=execute_per_site(_execute_step),
        validate_request=expect_sections(**validators),
        validate_reply=validate_reply,
        aggregation=PerSite(redact=lambda reply: reply) if has_reply else NoReply(),
        privacy=Unsupported("the count of domains has no noise", is_skippable=True),
        requires=(),
        is_opaque=True,
    )


OFFER_SKETCH_KEY = _declare_step(
    "offer_sketch_key",
    "A signed public key, for counting domains",
    expect_metadata(KeyOffer),
)
SHARE_SKETCH_SECRET = _declare_step(
    "share_sketch_secret",
    "A part of the sketch's key and the rounded number of domains, encrypted for the other sites",
    _expect_array_reply("ciphertexts", np.uint8, None, CIPHERTEXT_BYTES),
    roster=_validate_roster,
)
MASK_SKETCH = _declare_step(
    "mask_sketch",
    "A keyed sketch of external domains, masked so that only the sum over sites is readable",
    _expect_array_reply("masked", np.int32, ROW_COUNT, None),
    secrets=_expect_bytes("ciphertexts", None, None, CIPHERTEXT_BYTES),
)
PROVE_SKETCH = _declare_step(
    "prove_sketch",
    "A masked proof that the sketch counts each domain once",
    _expect_array_reply("proof", np.int32, PROOF_LENGTH),
    weights=_expect_bytes("seed", SECRET_BYTES),
)
VERIFY_SKETCHES = _declare_step(
    "verify_sketches",
    "Random shares that verify the other sites' proofs",
    _expect_array_reply("shares", np.int32, None, None),
    challenge=_validate_challenge,
)
SET_PREVALENCE = _declare_step(
    "set_prevalence", "Nothing", expect_empty_reply, result=_expect_bytes("bitmaps", 2, None)
)

PREVALENCE_QUERIES = (
    OFFER_SKETCH_KEY,
    SHARE_SKETCH_SECRET,
    MASK_SKETCH,
    PROVE_SKETCH,
    VERIFY_SKETCHES,
    SET_PREVALENCE,
)
