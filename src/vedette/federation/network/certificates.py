"""The federation's certificate authority, keys and PEM encoding."""

import hashlib
import secrets
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from vedette.federation.network.protocol import Address

COORDINATOR_NAME = "server"
"""The name that CellNet gives the root of a network."""

CA_VALIDITY_DAYS = 3650
_MAX_CLOCK_SKEW = timedelta(days=1)
_PEM = serialization.Encoding.PEM

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey


class TlsCredentials(NamedTuple):
    """One end's credentials, as PEM text."""

    ca_certificate: str
    certificate: str
    private_key: str


class CertificateAuthority(NamedTuple):
    certificate: x509.Certificate
    private_key: PrivateKey

    @classmethod
    def create(cls) -> CertificateAuthority:
        """Generate a self-signed authority that can only sign end-entity certificates."""
        return cls.sign_root(f"Vedette federation {secrets.token_hex(8)}", generate_private_key())

    @classmethod
    def sign_root(cls, name: str, key: PrivateKey) -> CertificateAuthority:
        """With an authority's own name and key, this renews it: what it issued stays valid."""
        key_usage = x509.KeyUsage(
            key_cert_sign=True,
            crl_sign=True,
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        builder = (
            _create_builder(name, key.public_key(), _create_x509_name(name), CA_VALIDITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(key_usage, critical=True)
        )
        return cls(builder.sign(key, hashes.SHA256()), key)

    def issue_site_certificate(
        self, identity: str, public_key: PublicKey, validity_days: float
    ) -> x509.Certificate:
        builder = self._create_leaf_builder(
            identity, public_key, validity_days, ExtendedKeyUsageOID.CLIENT_AUTH
        )
        return builder.sign(self.private_key, hashes.SHA256())

    def issue_coordinator_credentials(
        self, address: Address, validity_days: float = CA_VALIDITY_DAYS
    ) -> TlsCredentials:
        """Issue a server certificate for `address`, with a new ephemeral key."""
        key = generate_private_key()
        host = x509.IPAddress(address.ip) if address.ip else x509.DNSName(address.host)
        builder = self._create_leaf_builder(
            COORDINATOR_NAME, key.public_key(), validity_days, ExtendedKeyUsageOID.SERVER_AUTH
        )
        builder = builder.add_extension(x509.SubjectAlternativeName([host]), critical=False)
        certificate = builder.sign(self.private_key, hashes.SHA256())
        return TlsCredentials(
            encode_pem(self.certificate), encode_pem(certificate), encode_private_key(key)
        )

    def _create_leaf_builder(
        self, name: str, key: PublicKey, validity_days: float, usage: x509.ObjectIdentifier
    ) -> x509.CertificateBuilder:
        issuer_key_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(
            self.private_key.public_key()
        )
        return (
            _create_builder(name, key, self.certificate.subject, validity_days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
            .add_extension(issuer_key_id, critical=False)
        )


def generate_private_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def get_expiry_time(pem: str) -> float:
    return parse_certificate(pem).not_valid_after_utc.timestamp()


def get_validity_days(certificate: x509.Certificate) -> float:
    """Return the `validity_days` with which `certificate` was issued."""
    lifetime = certificate.not_valid_after_utc - certificate.not_valid_before_utc
    return (lifetime - _MAX_CLOCK_SKEW) / timedelta(days=1)


def is_renewal_due(certificate: x509.Certificate) -> bool:
    """Return True in the last third of the certificate's lifetime, and after it."""
    expiry_time = certificate.not_valid_after_utc
    return expiry_time - datetime.now(UTC) < (expiry_time - certificate.not_valid_before_utc) / 3


def compute_key_digest(certificate: x509.Certificate) -> str:
    key_format = serialization.PublicFormat.SubjectPublicKeyInfo
    return hashlib.sha256(certificate.public_key().public_bytes(_PEM, key_format)).hexdigest()


def create_signing_request(name: str, private_key: PrivateKey) -> str:
    """Return a PKCS #10 certificate signing request as PEM text."""
    builder = x509.CertificateSigningRequestBuilder().subject_name(_create_x509_name(name))
    return encode_pem(builder.sign(private_key, hashes.SHA256()))


def parse_signing_request(pem: bytes) -> tuple[str, PublicKey]:
    """Return the common name and public key of a request. Raise `ValueError` if it is invalid."""
    request = x509.load_pem_x509_csr(pem)
    key = request.public_key()
    if not (request.is_signature_valid and isinstance(key, PublicKey) and key.key_size == 256):
        raise ValueError("the request is not self-signed with a P-256 key")
    return get_common_name(request), key


def parse_certificate(pem: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(pem.encode())


def parse_matching_key(pem: str, certificate: x509.Certificate) -> PrivateKey:
    """Parse a private key. Raise `ValueError` unless it is the key of `certificate`."""
    key = serialization.load_pem_private_key(pem.encode(), None)
    if not isinstance(key, PrivateKey) or key.public_key() != certificate.public_key():
        raise ValueError("the key does not match the certificate")
    return key


def encode_pem(signed_object: x509.Certificate | x509.CertificateSigningRequest) -> str:
    return signed_object.public_bytes(_PEM).decode()


def encode_private_key(key: PrivateKey) -> str:
    key_format = serialization.PrivateFormat.PKCS8
    return key.private_bytes(_PEM, key_format, serialization.NoEncryption()).decode()


def get_common_name(signed_object: x509.Certificate | x509.CertificateSigningRequest) -> str:
    (name,) = signed_object.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(name.value)


def _create_x509_name(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _create_builder(
    name: str, key: PublicKey, issuer: x509.Name, validity_days: float
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(_create_x509_name(name))
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _MAX_CLOCK_SKEW)
        .not_valid_after(now + timedelta(validity_days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
