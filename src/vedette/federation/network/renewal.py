"""Renewal of the authority's and the sites' certificates, each for its existing key."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography.exceptions import InvalidSignature

from vedette.errors import BadMessageError, CorruptFileError
from vedette.federation.network import certificates
from vedette.federation.network.certificates import PublicKey, is_renewal_due, parse_certificate
from vedette.federation.network.enrollment import (
    ENROLLMENT_FILE,
    Enrollment,
    Invite,
    lock_state_directory,
)
from vedette.progress import logger

RENEWED_INVITE_FILE = "renewed.invite"


def renew_authority(state_directory: Path) -> Enrollment:
    """Return the enrollment, after renewing its authority's certificate if that is due."""
    enrollment = Enrollment.from_directory(state_directory)
    if not is_renewal_due(parse_certificate(enrollment.ca_certificate)):
        return enrollment
    with lock_state_directory(state_directory):
        enrollment = Enrollment.from_directory(state_directory).renew_authority(state_directory)
        enrollment.save(state_directory / ENROLLMENT_FILE)
    return enrollment


def renew_site_certificate(state_directory: Path, identity: str, pem: str) -> str:
    """Return a successor to the certificate `pem`, which the peer `identity` has presented.

    Raise `BadMessageError` unless it is the latest certificate of an enrolled site, or has its key.
    """
    with lock_state_directory(state_directory):
        enrollment = Enrollment.from_directory(state_directory)
        authority = enrollment.load_authority(state_directory)
        try:
            certificate = parse_certificate(pem)
            certificate.verify_directly_issued_by(authority.certificate)
        except ValueError, TypeError, InvalidSignature:
            raise BadMessageError("this federation did not issue it.") from None
        name = enrollment.get_names_by_identity().get(identity)
        public_key = certificate.public_key()
        if not name or certificates.get_common_name(certificate) != identity:
            raise BadMessageError("it is not that of an enrolled site.")
        # Otherwise an invite that the operator has replaced would never expire.
        if not enrollment.sites[name].has_latest_key(certificate):
            raise BadMessageError("a newer invite has replaced it. Use that one at the site.")
        if not is_renewal_due(certificate) or certificate.not_valid_after_utc < datetime.now(UTC):
            raise BadMessageError("it is not due for renewal, or has expired.")
        assert isinstance(public_key, PublicKey)
        validity_days = max(certificates.get_validity_days(certificate), 1)
        renewed = authority.issue_site_certificate(identity, public_key, validity_days)
        enrollment.record_certificate(name, renewed, enrollment.sites[name].has_own_key)
        enrollment.save(state_directory / ENROLLMENT_FILE)
    return certificates.encode_pem(renewed)


class RenewableCredentials:
    """A site's invite and its renewals. These are stored apart, so the invite may be read-only."""

    def __init__(self, invite_path: Path, key_path: Path | None, output_directory: Path) -> None:
        self._renewal_path = output_directory / RENEWED_INVITE_FILE
        self.invite = Invite.load(invite_path)
        if self._renewal_path.exists():
            try:
                renewal = Invite.load(self._renewal_path)
                self.invite = self._merge_renewal(renewal.ca_certificate, renewal.certificate)
            except CorruptFileError as error:
                logger.warning(f"Continuing without the renewed certificate. {error}")
        self.current = self.invite.load_credentials(invite_path, key_path)

    def get_expiring_certificate(self) -> str | None:
        """Return the site's certificate if it is due for renewal."""
        pem = self.current.certificate
        return pem if is_renewal_due(parse_certificate(pem)) else None

    def apply_renewal(self, ca_certificate: str, certificate: str | None) -> None:
        """Store and use whichever of the two is a valid successor."""
        if (invite := self._merge_renewal(ca_certificate, certificate)) == self.invite:
            return
        invite.model_copy(update={"private_key": None}).save(self._renewal_path)
        self.invite = invite
        self.current = self.current._replace(
            ca_certificate=invite.ca_certificate, certificate=invite.certificate
        )
        logger.warning(f"Saved a renewed certificate in {self._renewal_path}.")

    def _merge_renewal(self, ca_certificate: str, certificate: str | None) -> Invite:
        invite = self.invite
        candidates = {"ca_certificate": ca_certificate, "certificate": certificate}
        successors = {
            field: pem
            for field, pem in candidates.items()
            if pem and _is_successor(pem, getattr(invite, field), invite.ca_certificate)
        }
        return invite.model_copy(update=successors)


def _is_successor(pem: str, previous_pem: str, ca_pem: str) -> bool:
    """Return True if `pem` is a later certificate of the same authority, name and key."""
    with suppress(ValueError, TypeError, InvalidSignature):
        certificate, previous = parse_certificate(pem), parse_certificate(previous_pem)
        certificate.verify_directly_issued_by(parse_certificate(ca_pem))
        return (
            certificate.subject == previous.subject
            and certificate.public_key() == previous.public_key()
            and certificate.not_valid_after_utc > previous.not_valid_after_utc
        )
    return False
