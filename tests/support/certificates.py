"""Certificates and free ports for parties on this machine."""

import socket
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ampify.core.training.hosts.certificates import Credentials

PEM = serialization.Encoding.PEM


def write_certificate(folder, name, subject=None, issuer=None, days=1):
    """NAME.pem and NAME.key, as `openssl req -x509` makes them, or signed by another's key."""
    key = signer = ec.generate_private_key(ec.SECP256R1())
    holder = signed_by = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject or name)])
    chain = b""
    if issuer:
        chain = (folder / f"{issuer}.pem").read_bytes()
        signed_by = x509.load_pem_x509_certificate(chain).subject
        signer = serialization.load_pem_private_key((folder / f"{issuer}.key").read_bytes(), None)
    now = datetime.now(timezone.utc)
    period = now - timedelta(days=2), now + timedelta(days=days)
    certificate = (
        x509.CertificateBuilder(
            signed_by, holder, key.public_key(), x509.random_serial_number(), *period
        )
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
        .sign(signer, hashes.SHA256())
    )
    (folder / f"{name}.pem").write_bytes(certificate.public_bytes(PEM) + chain)
    plain = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / f"{name}.key").write_bytes(plain)


def credentials(folder, name, *peers, **renamed):
    """Makes the files that are missing. `bank="other"` takes other.pem for the bank's."""
    files = {peer: peer for peer in peers} | renamed
    for stem in (name, *files.values()):
        if not (folder / f"{stem}.pem").exists():
            write_certificate(folder, stem)
    peer_certs = {peer: folder / f"{stem}.pem" for peer, stem in files.items()}
    return Credentials.read(folder / f"{name}.pem", folder / f"{name}.key", peer_certs)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"127.0.0.1:{taken.getsockname()[1]}"
