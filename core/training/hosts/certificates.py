"""Who is who between organisations: one's own certificate and key, and those of the peers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from ...errors import InputError
from ...files.inputs import read_bounded

_MOST_BYTES = 2**20
_MAKE_ONE = (
    "Make a certificate and its key with: openssl req -x509 -newkey rsa:3072 -nodes -days 365 "
    "-subj /CN=NAME -keyout NAME.key -out NAME.pem"
)


@dataclass(frozen=True)
class Certificate:
    """A file's first certificate is its holder's. Any others are those of its issuers."""

    chain: tuple[x509.Certificate, ...]
    # A name that it was issued for. TLS asks for one, though peers are known by certificate alone.
    subject: str

    @classmethod
    def read(cls, path: Path) -> "Certificate":
        try:
            chain = x509.load_pem_x509_certificates(read_bounded(path, _MOST_BYTES))
            subjects = _subjects(chain[0])
        except ValueError:
            raise InputError(f"{path} holds no certificate in PEM format.", _MAKE_ONE) from None
        if not subjects:
            raise InputError(f"the certificate {path} names no holder.", _MAKE_ONE)
        begins, ends = chain[0].not_valid_before_utc, chain[0].not_valid_after_utc
        if not begins <= datetime.now(timezone.utc) <= ends:
            period = f"from {begins:%Y-%m-%d %H:%M} to {ends:%Y-%m-%d %H:%M} UTC"
            raise InputError(f"the certificate {path} is valid only {period}.", _MAKE_ONE)
        if chain[-1].issuer != chain[-1].subject:
            raise InputError(
                f"the certificate {path} is not self-signed, and comes without its issuer's.",
                "Append its issuers' certificates to the file, up to the root.",
            )
        return cls(tuple(chain), subjects[0])

    @property
    def pem(self) -> bytes:
        return b"".join(member.public_bytes(Encoding.PEM) for member in self.chain)

    @property
    def holders_pem(self) -> bytes:
        return self.chain[0].public_bytes(Encoding.PEM)


def _subjects(certificate: x509.Certificate) -> list[str]:
    """In the order in which TLS looks: the common name counts only if there is no other."""
    names: list[object] = []
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            names += extension.value.get_values_for_type(x509.DNSName)
            names += extension.value.get_values_for_type(x509.IPAddress)
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return [str(name) for name in (*names, *(attribute.value for attribute in common))]


@dataclass(frozen=True)
class Credentials:
    own: Certificate
    key: bytes = field(repr=False)
    peers: Mapping[str, Certificate]

    @classmethod
    def read(cls, cert: Path, key: Path, peer_certs: Mapping[str, Path]) -> "Credentials":
        own = Certificate.read(cert)
        peers = {name: Certificate.read(path) for name, path in peer_certs.items()}
        holders = {own.chain[0]: "--cert"}
        for name, peer in peers.items():
            if (other := holders.setdefault(peer.chain[0], name)) != name:
                raise InputError(
                    f"--peer-cert gives {name} the same certificate as {other}.",
                    "Each side needs a certificate and a key of its own.",
                )
        return cls(own, _key_of(own, cert, key), peers)

    def peer_with(self, pem: bytes) -> str | None:
        """Whose certificate that is. One that a peer has merely signed is nobody's."""
        shown = x509.load_pem_x509_certificate(pem)
        return next((name for name, peer in self.peers.items() if peer.chain[0] == shown), None)


def _key_of(certificate: Certificate, cert: Path, path: Path) -> bytes:
    try:
        key = load_pem_private_key(read_bounded(path, _MOST_BYTES), password=None)
    except TypeError:
        remedy = f"Write a copy without one: openssl pkey -in {path.name} -out plain.key"
        raise InputError(f"the key {path} has a passphrase.", remedy) from None
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{path} holds no private key in PEM format.", _MAKE_ONE) from None
    if key.public_key() != certificate.chain[0].public_key():
        remedy = "Give --cert and --key the two files that were made together."
        raise InputError(f"{path} is not the key of the certificate {cert}.", remedy)
    if not isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
        raise InputError(f"gRPC takes RSA and ECDSA keys, and {path} is neither.", _MAKE_ONE)
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
