"""A site's private key and its self-signed certificate. Neighbours pin the certificate itself."""

import os
import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from thinwire.data import read_text
from thinwire.errors import InputError
from thinwire.writing import writing

TLS_NAME = "thinwire"
"""The host name in every certificate, as a site is known by its certificate and not by its address."""
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
SIGNATURE = ec.ECDSA(hashes.SHA256())


@dataclass(frozen=True)
class Certificate:
    """A site's certificate. Two are equal only if all their bytes are."""

    parsed: x509.Certificate

    @classmethod
    def from_pem(cls, pem: bytes) -> "Certificate":
        return cls(x509.load_pem_x509_certificate(pem))

    @classmethod
    def read(cls, path: Path) -> "Certificate":
        text = read_text(path)
        if "PRIVATE KEY" in text:
            raise InputError(f"{path} holds a private key, which must stay with its site. Name the .crt file")
        try:
            parsed = x509.load_pem_x509_certificate(text.encode())
            names = parsed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            has_our_name = TLS_NAME in names.get_values_for_type(x509.DNSName)
            is_usable = has_our_name and isinstance(parsed.public_key(), ec.EllipticCurvePublicKey)
        except (ValueError, x509.ExtensionNotFound, UnsupportedAlgorithm):
            is_usable = False
        if not is_usable:
            raise InputError(f"{path} is damaged, or is no certificate from `thinwire keygen`. Ask its site for it")
        return cls(parsed)

    @property
    def pem(self) -> bytes:
        return self.parsed.public_bytes(Encoding.PEM)

    @property
    def der(self) -> bytes:
        return self.parsed.public_bytes(Encoding.DER)

    @property
    def fingerprint(self) -> str:
        return self.parsed.fingerprint(hashes.SHA256()).hex()

    @property
    def lapse(self) -> str:
        """Why it is not valid now, if it is not."""
        now = datetime.now(UTC)
        start = self.parsed.not_valid_before_utc
        end = self.parsed.not_valid_after_utc
        if now < start:
            return f"is not valid before {start:%Y-%m-%d %H:%M} UTC. Check this machine's clock"
        return f"expired on {end:%Y-%m-%d}. Make a new one with `thinwire keygen`" if now > end else ""

    def has_signed(self, statement: bytes, signature: bytes) -> bool:
        """Whether the holder of this certificate's key made this signature."""
        key = self.parsed.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        try:
            key.verify(signature, statement, SIGNATURE)
        except InvalidSignature:
            return False
        return True


@dataclass(frozen=True)
class Identity:
    """This site's private key, as PEM, and the certificate that belongs to it."""

    key: bytes = field(repr=False)
    certificate: Certificate

    def sign(self, statement: bytes) -> bytes:
        key = serialization.load_pem_private_key(self.key, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return key.sign(statement, SIGNATURE)


def require_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise InputError(f"a site's name has up to 63 letters a to z, digits, dashes and underscores, not {name!r}")
    return name


def make_keys(name: str, folder: Path, days: float) -> tuple[Path, Path]:
    """Write `NAME.key` and `NAME.crt`, and return their paths."""
    key_path, certificate_path = (folder / f"{require_name(name)}.{kind}" for kind in ("key", "crt"))
    for path in (key_path, certificate_path):
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and neighbours may trust it. Move it away, or name another folder")
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)
    # TLS looks a certificate up by its subject, so two with one subject would hide each other.
    parts = {x509.NameOID.COMMON_NAME: name, x509.NameOID.SERIAL_NUMBER: secrets.token_hex(8)}
    subject = x509.Name([x509.NameAttribute(*part) for part in parts.items()])
    validity = now - timedelta(days=2), now + timedelta(days=days)  # a neighbour's clock may be behind
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *validity)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    with writing(key_path):
        folder.mkdir(parents=True, exist_ok=True)
        key_path.touch(0o600, exist_ok=False)
        key_path.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        certificate_path.write_bytes(certificate.public_bytes(Encoding.PEM))
    return key_path, certificate_path


def read_key(path: Path, certificate: Certificate) -> bytes:
    """Return the key that belongs to `certificate`, as PEM."""
    if not path.is_file():
        raise InputError(f"this site's key is not at {path}. Put it there, or say where it is with --key")
    if path.stat().st_mode & 0o077:
        raise InputError(f"others can read or change the key {path}. Run chmod 600 on it")
    try:
        key = serialization.load_pem_private_key(read_text(path).encode(), None)
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged, or is no key from `thinwire keygen`") from None
    if key.public_key() != certificate.parsed.public_key():
        raise InputError(f"{path} is not the key of this site's certificate. Check the site's name, and --key")
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
