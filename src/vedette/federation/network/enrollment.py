"""The enrollment file, site invites and the registry of enrolled sites."""

import json
import os
import re
import secrets
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, ConfigDict, Field, field_validator

from vedette.errors import CorruptFileError, ErrorCode, InputError
from vedette.federation.network import certificates
from vedette.federation.network.certificates import (
    CertificateAuthority,
    PublicKey,
    TlsCredentials,
    parse_certificate,
)
from vedette.io.documents import parse_document, read_document_bytes
from vedette.io.files import translate_write_errors
from vedette.progress import logger

FORMAT_VERSION = 1
ENROLLMENT_FILE = "enrolment.json"
CA_KEY_FILE = "authority.key"
MAX_ENROLLED_SITES = 1000
SITE_NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,47}$"

_MAX_FILE_BYTES = 1 << 20
_EXPIRY_WARNING_DAYS = 14

_STORED_KEYS = {
    "site_name": "site",
    "ca_certificate": "authority",
    "private_key": "key",
    "expiry_date": "expires",
    "has_own_key": "own_key",
}
"""The JSON key of each field whose name differs from it."""


class _StoredModel(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        alias_generator=lambda name: _STORED_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class PrivateJsonFile(_StoredModel):
    """A versioned JSON file that only its owner can read."""

    file_type: ClassVar[str]

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            document = parse_document(json.loads, read_small_file(path))
            if document["vedette"] != cls.file_type:
                raise ValueError
            if document["format"] <= FORMAT_VERSION:
                return cls.model_validate(document, by_name=False)
        except InputError:
            raise
        except ValueError, KeyError, TypeError:
            raise CorruptFileError(
                f"{path}: is not a valid Vedette {cls.__name__.lower()} file. Specify a file that "
                "`vedette enroll` wrote."
            ) from None
        raise InputError(
            f"{path}: has format version {document['format']}, but this release reads versions up "
            f"to {FORMAT_VERSION}. Upgrade Vedette.",
            ErrorCode.NEWER_FORMAT,
        )

    def save(self, path: Path) -> None:
        header = {"vedette": self.file_type, "format": FORMAT_VERSION}
        write_private_file(path, json.dumps(header | self.model_dump(mode="json"), indent=2) + "\n")


class Invite(PrivateJsonFile):
    """The address and certificates with which a site connects to the coordinator."""

    file_type: ClassVar[str] = "invite"

    site_name: str = Field(pattern=SITE_NAME_PATTERN)
    address: str
    ca_certificate: str
    certificate: str
    private_key: str | None = Field(repr=False)
    """None if the site generated its own key."""

    @field_validator("ca_certificate", "certificate")
    @classmethod
    def _validate_certificate(cls, pem: str) -> str:
        parse_certificate(pem)
        return pem

    def load_credentials(self, invite_path: Path, key_path: Path | None = None) -> TlsCredentials:
        """Return the site's credentials, validated here because a failed handshake gives no reason.

        The key comes from `key_path`, or else the invite, or else the .key file beside it.
        """
        certificate = parse_certificate(self.certificate)
        try:
            certificate.verify_directly_issued_by(parse_certificate(self.ca_certificate))
        except ValueError, InvalidSignature:
            raise InputError(
                f"{invite_path}: the site's certificate was not issued by the invite's "
                "certificate authority. Request a new invite.",
                ErrorCode.INVALID_CREDENTIALS,
            ) from None
        check_certificate_expiry(self.certificate)
        check_certificate_expiry(self.ca_certificate, "The invite's certificate authority (CA)")
        private_key = self._load_private_key(invite_path, key_path)
        remaining_days = (certificate.not_valid_after_utc - datetime.now(UTC)).days
        if remaining_days < _EXPIRY_WARNING_DAYS:
            logger.warning(f"{invite_path}: expires in {remaining_days} days. Request a renewal.")
        return TlsCredentials(self.ca_certificate, self.certificate, private_key)

    def _load_private_key(self, invite_path: Path, key_path: Path | None) -> str:
        embedded_key = None if key_path else self.private_key
        path = invite_path if embedded_key else key_path or invite_path.with_suffix(".key")
        if not path.exists():
            raise InputError(
                f"{path}: not found. Specify the site's private key with --key.",
                ErrorCode.FILE_NOT_FOUND,
            )
        try:
            pem = embedded_key or read_small_file(path).decode()
            certificates.parse_matching_key(pem, parse_certificate(self.certificate))
        except ValueError, TypeError:
            raise InputError(
                f"{path}: does not contain the private key of site {self.site_name!r}. Specify "
                "that key with --key.",
                ErrorCode.INVALID_CREDENTIALS,
            ) from None
        if path.stat().st_mode & 0o077:
            logger.warning(f"{path}: other users can read the site's key. Run chmod 600 on it.")
        return pem


class EnrolledSite(_StoredModel):
    identity: str
    """The common name in its certificate. It survives renewal but not removal, so a leaked invite
    stays invalid when the site is enrolled again."""

    expiry_date: str
    has_own_key: bool
    key_digest: str | None = Field(None, exclude_if=lambda digest: digest is None)
    """Of the key in its latest certificate. Earlier releases did not record it."""

    def get_expiry_time(self) -> float:
        """Return the start of the day on which the latest certificate expires."""
        return datetime.fromisoformat(self.expiry_date).replace(tzinfo=UTC).timestamp()

    def has_latest_key(self, certificate: x509.Certificate) -> bool:
        if self.key_digest:
            return self.key_digest == certificates.compute_key_digest(certificate)
        return self.expiry_date == _format_expiry_date(certificate)


class Enrollment(PrivateJsonFile):
    """The coordinator's record of a federation."""

    file_type: ClassVar[str] = "enrolment"

    address: str
    ca_certificate: str
    sites: dict[str, EnrolledSite]
    """By name, in enrollment order."""

    @classmethod
    def from_directory(cls, state_directory: Path) -> Enrollment:
        if not (state_directory / ENROLLMENT_FILE).exists():
            raise InputError(
                f"{state_directory}: contains no federation. Create one with: vedette enroll "
                "SITE... --state DIR --address HOST:PORT",
                ErrorCode.FILE_NOT_FOUND,
            )
        return cls.load(state_directory / ENROLLMENT_FILE)

    @classmethod
    def create(cls, state_directory: Path, address: str) -> Enrollment:
        """Create a certificate authority, store its key, and return an enrollment without sites."""
        authority = CertificateAuthority.create()
        key_pem = certificates.encode_private_key(authority.private_key)
        write_private_file(state_directory / CA_KEY_FILE, key_pem)
        ca_certificate = certificates.encode_pem(authority.certificate)
        return cls(address=address, ca_certificate=ca_certificate, sites={})

    def load_authority(self, state_directory: Path) -> CertificateAuthority:
        key_path = state_directory / CA_KEY_FILE
        key_pem = read_small_file(key_path)
        try:
            certificate = parse_certificate(self.ca_certificate)
            private_key = certificates.parse_matching_key(key_pem.decode(), certificate)
        except ValueError, TypeError:
            raise InputError(
                f"{key_path}: is not the key of this federation's certificate authority. Restore "
                "it from a backup, or enroll the sites with a new --state directory.",
                ErrorCode.INVALID_CREDENTIALS,
            ) from None
        return CertificateAuthority(certificate, private_key)

    def renew_authority(self, state_directory: Path) -> Enrollment:
        """Return a copy whose authority has a new certificate, for the same name and key."""
        certificate, key = self.load_authority(state_directory)
        renewed, _ = CertificateAuthority.sign_root(certificates.get_common_name(certificate), key)
        logger.warning(f"Renewed the certificate authority until {_format_expiry_date(renewed)}.")
        return self.model_copy(update={"ca_certificate": certificates.encode_pem(renewed)})

    def get_names_by_identity(self) -> dict[str, str]:
        return {site.identity: name for name, site in self.sites.items()}

    def record_certificate(
        self, name: str, certificate: x509.Certificate, has_own_key: bool
    ) -> None:
        self.sites[name] = EnrolledSite(
            identity=certificates.get_common_name(certificate),
            expiry_date=_format_expiry_date(certificate),
            has_own_key=has_own_key,
            key_digest=certificates.compute_key_digest(certificate),
        )

    def issue_invite(
        self,
        authority: CertificateAuthority,
        name: str,
        site_public_key: PublicKey | None,
        validity_days: int,
    ) -> Invite:
        """Enroll or renew a site. Without `site_public_key`, the invite contains a new key."""
        enrolled_site = self.sites.get(name)
        identity = enrolled_site.identity if enrolled_site else f"{name}-{secrets.token_hex(6)}"
        new_key = certificates.generate_private_key()
        certificate = authority.issue_site_certificate(
            identity, site_public_key or new_key.public_key(), validity_days
        )
        self.record_certificate(name, certificate, has_own_key=bool(site_public_key))
        return Invite(
            site_name=name,
            address=self.address,
            ca_certificate=self.ca_certificate,
            certificate=certificates.encode_pem(certificate),
            private_key=None if site_public_key else certificates.encode_private_key(new_key),
        )


class SiteRegistry:
    """The enrolled sites, which `vedette enroll` may change during a run."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / ENROLLMENT_FILE
        self._file_signature = self._read_file_signature()
        self._load_enrollment()

    def reload_if_changed(self) -> bool:
        """Reload the enrollment file if it has changed, and return whether it had."""
        file_signature = self._read_file_signature()
        if file_signature == self._file_signature:
            return False
        self._file_signature = file_signature
        try:
            self._load_enrollment()
        except InputError as error:
            logger.warning(f"Keeping the previous list of enrolled sites. {error}")
        return True

    def _read_file_signature(self) -> tuple[int, int] | None:
        status = self._path.stat() if self._path.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)

    def _load_enrollment(self) -> None:
        self.enrollment = Enrollment.load(self._path)
        self.names_by_identity = self.enrollment.get_names_by_identity()


def lock_state_directory(state_directory: Path) -> BaseFileLock:
    """Create the directory, and return the lock that serializes changes to the enrollment."""
    if state_directory.is_file():
        raise InputError(
            f"{state_directory}: is a file. Specify a directory with --state.",
            ErrorCode.INVALID_OPTION,
        )
    state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLock(state_directory / ".lock")


def _format_expiry_date(certificate: x509.Certificate) -> str:
    return f"{certificate.not_valid_after_utc:%Y-%m-%d}"


def check_certificate_expiry(certificate: str, subject: str = "This site's certificate") -> None:
    """Raise if the PEM `certificate` of a site's invite has expired."""
    expiry_time = parse_certificate(certificate).not_valid_after_utc
    if expiry_time < datetime.now(UTC):
        raise InputError(
            f"{subject} expired on {expiry_time:%Y-%m-%d}. Request a new invite, "
            "which the coordinator writes with `vedette enroll SITE --renew`.",
            ErrorCode.INVALID_CREDENTIALS,
        )


def check_site_name(name: str) -> None:
    if not re.fullmatch(SITE_NAME_PATTERN, name):
        raise InputError(
            f"Invalid site name {name!r}. Use up to 48 letters, digits, _ and -, starting with a "
            "letter or digit.",
            ErrorCode.INVALID_OPTION,
        )


def read_small_file(path: Path) -> bytes:
    """Read at most 1 MiB, because `path` may be a large data file that was passed by mistake."""
    return read_document_bytes(path, _MAX_FILE_BYTES)


def write_private_file(path: Path, text: str) -> None:
    """Write `text` atomically to a file that has mode 0600 from its creation.

    `open_atomic_writer` creates its file under the umask, so another user could open it before
    a chmod.
    """
    with translate_write_errors(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(".partial", f".{path.name}.", path.parent)
        try:
            with os.fdopen(descriptor, "w") as stream:
                stream.write(text)
                stream.flush()
                os.fsync(descriptor)
            Path(temporary_path).replace(path)
        finally:
            Path(temporary_path).unlink(missing_ok=True)
