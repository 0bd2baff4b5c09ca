"""Signs the keys that sites exchange, so that the coordinator that relays them cannot swap them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Annotated, NamedTuple, Self, TypedDict

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.hashes import SHA256
from pydantic import Field

from vedette.errors import CorruptFileError, ErrorCode, InputError
from vedette.federation.network import certificates
from vedette.federation.network.certificates import PublicKey, TlsCredentials
from vedette.federation.network.enrollment import MAX_ENROLLED_SITES, read_small_file
from vedette.federation.protections.secure.primitives import AgreementError

_SIGNATURE_ALGORITHM = ECDSA(SHA256())


class Signature(TypedDict):
    certificate: Annotated[str, Field(max_length=4096)]
    signature: Annotated[str, Field(pattern=r"^([0-9a-f]{2}){1,80}$")]


class SiteIdentity(NamedTuple):
    credentials: TlsCredentials
    peer_keys: Sequence[PublicKey] | None = None
    """The only keys that other sites may have. If None, the federation's CA decides."""

    @classmethod
    def load(cls, credentials: TlsCredentials, peers_directory: str | None) -> Self:
        return cls(credentials, load_peer_keys(peers_directory) if peers_directory else None)

    @classmethod
    def create_simulated(cls, site_count: int) -> list[Self]:
        """Return identities from a temporary certificate authority."""
        authority = certificates.CertificateAuthority.create()
        ca_pem = certificates.encode_pem(authority.certificate)
        identities = []
        for index in range(site_count):
            key = certificates.generate_private_key()
            certificate = authority.issue_site_certificate(f"site-{index}", key.public_key(), 365)
            pems = certificates.encode_pem(certificate), certificates.encode_private_key(key)
            identities.append(cls(TlsCredentials(ca_pem, *pems)))
        return identities

    def sign_message(self, message: bytes) -> Signature:
        """`message` must start with its purpose, so that it is valid in no other protocol."""
        _, certificate, key_pem = self.credentials
        key = certificates.parse_matching_key(key_pem, certificates.parse_certificate(certificate))
        signature = key.sign(message, _SIGNATURE_ALGORITHM)
        return Signature(certificate=certificate, signature=signature.hex())

    def verify_roster(
        self, messages: Sequence[bytes], signatures: Sequence[Signature]
    ) -> list[str]:
        """Return each signer's name. Raise `AgreementError` unless they are distinct sites."""
        if len(messages) != len(signatures):
            raise AgreementError("a key is not signed")
        signers = dict(map(self._verify_signature, messages, signatures, strict=True))
        if len({key.public_numbers() for key in signers.values()}) < len(messages):
            raise AgreementError("a site is in the roster twice")
        return list(signers)

    def _verify_signature(self, message: bytes, signature: Signature) -> tuple[str, PublicKey]:
        """Return the name and the key in the signer's certificate."""
        ca_pem, own_pem, _ = self.credentials
        try:
            certificate = _parse_issued_certificate(signature["certificate"], ca_pem)
            name, key = certificates.get_common_name(certificate), certificate.public_key()
            if not isinstance(key, PublicKey):
                raise ValueError
            key.verify(bytes.fromhex(signature["signature"]), message, _SIGNATURE_ALGORITHM)
        except ValueError, TypeError, KeyError, InvalidSignature:
            raise AgreementError("a key is not signed by a site of this federation") from None
        is_expired = certificate.not_valid_after_utc < datetime.now(UTC)
        if is_expired or name == certificates.COORDINATOR_NAME:
            raise AgreementError(f"the certificate of {name!r} has expired or is not a site's")
        is_own = signature["certificate"] == own_pem
        if self.peer_keys is not None and not is_own and key not in self.peer_keys:
            raise AgreementError(f"the key of {name!r} is not in --peers")
        return name, key


def load_peer_keys(directory: str) -> list[PublicKey]:
    """Return the public key of each signing request in `directory`."""
    if not (paths := sorted(Path(directory).glob("*.request"))):
        raise InputError(
            f"--peers {directory}: contains no SITE.request file. Copy there the file that each "
            "other site wrote with `vedette enroll SITE --request`.",
            ErrorCode.FILE_NOT_FOUND,
        )
    keys = []
    for path in paths:
        content = read_small_file(path)
        try:
            keys.append(certificates.parse_signing_request(content)[1])
        except ValueError:
            raise CorruptFileError(
                f"{path}: is not a valid signing request. Copy it from that site again."
            ) from None
    return keys


@lru_cache(maxsize=MAX_ENROLLED_SITES)  # Every secure sum presents the same certificates.
def _parse_issued_certificate(pem: str, ca_pem: str) -> x509.Certificate:
    certificate, authority = map(certificates.parse_certificate, (pem, ca_pem))
    certificate.verify_directly_issued_by(authority)
    if certificate == authority:
        raise ValueError("the certificate is the authority's")
    return certificate
