"""`PrevalenceParticipant`: a site's side of the protocol, and the state that it retains."""

from collections.abc import Generator

import numpy as np

from vedette.federation.protections.secure.identity import SiteIdentity
from vedette.federation.protections.secure.primitives import AgreementError
from vedette.progress import format_names, logger
from vedette.section import Section
from vedette.traffic.prevalence.key_agreement import KeyAgreement
from vedette.traffic.prevalence.site_domains import SiteDomains
from vedette.traffic.prevalence.sketch import KeyedSketch, get_capacity
from vedette.traffic.prevalence.table import PrevalenceTable
from vedette.traffic.prevalence.verified_sum import BitMasker

type _Steps = Generator[tuple[Section, str], Section]
"""Yields a reply with the name of the section that must come next, and receives that section."""


class PrevalenceParticipant:
    """Runs each step once per set of keys. A step that is out of order ends the attempt."""

    def __init__(self, domains: SiteDomains, identity: SiteIdentity, is_networked: bool) -> None:
        self._domains, self._identity, self._is_networked = domains, identity, is_networked
        self._matches = np.zeros((2, len(domains.names)), bool)
        self._expected_name: str | None = None

    def offer_key(self) -> Section:
        """Start an attempt, with new keys."""
        self._steps = self._iter_steps()
        reply, self._expected_name = next(self._steps)
        return reply

    def answer_step(self, name: str, section: Section) -> Section | None:
        expected_name, self._expected_name = self._expected_name, None
        if name != expected_name:
            return None
        try:
            reply, self._expected_name = self._steps.send(section)
        except StopIteration:
            return None
        except AgreementError as error:
            logger.warning(f"This site does not count domains with the others: {error}.")
            return None
        return reply

    def create_table(self) -> PrevalenceTable:
        """Without a result, the table still carries the domains' ages to the next run."""
        return self._domains.create_table(*self._matches)

    def _iter_steps(self) -> _Steps:
        domains = self._domains
        agreement = KeyAgreement(self._identity, get_capacity(len(domains.names)))
        roster = yield Section(dict(agreement.offer)), "roster"
        ciphertexts = agreement.encrypt_secret(roster.metadata["offers"])
        secrets = yield Section({}, {"ciphertexts": ciphertexts}), "secrets"
        parameters = agreement.decrypt_sketch_parameters(secrets.arrays["ciphertexts"])
        sketch = KeyedSketch(domains.names, *parameters)
        bits = sketch.encode_domains(domains.is_endorsed)
        masker = BitMasker(bits, agreement.index, agreement.pair_keys)
        weights = yield Section({}, {"masked": masker.mask_bits()}), "weights"
        proof = masker.create_proof(weights.arrays["seed"].tobytes())
        challenge = yield Section({}, {"proof": proof}), "challenge"
        shares = masker.compute_shares(challenge.metadata["point"])
        result = yield Section({}, {"shares": shares}), "result"
        if result.arrays["bitmaps"].shape != (2, sketch.cell_count // 8):
            raise AgreementError("the result does not have the size of the sketch")
        self._matches = sketch.match_domains(result.arrays["bitmaps"])
        if self._is_networked:
            shared_count, endorsed_count = self._matches.sum(axis=1)
            logger.warning(
                f"Counted domains among {format_names(agreement.site_identities)}. Of this site's "
                f"{len(domains.names):,} domains and behaviors, {shared_count:,} are shared and "
                f"{endorsed_count:,} endorsed."
            )
