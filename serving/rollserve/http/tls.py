"""The certificate of an `https` address: from a keystore, from PEM files, or self-signed."""

import ipaddress
import logging
import secrets
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import pkcs12

from ..config.properties import ConfigError
from ..config.server import ServerConfig

log = logging.getLogger("rollserve.http")

Identity = tuple[PrivateKeyTypes, list[x509.Certificate]]


def self_signed() -> tuple[ec.EllipticCurvePrivateKey, list[x509.Certificate]]:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - timedelta(days=1), now + timedelta(days=365)
    )
    return key, [builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False).sign(key, hashes.SHA256())]


def _from_keystore(file: Path, password: str) -> Identity:
    key, certificate, chain = pkcs12.load_key_and_certificates(file.read_bytes(), password.encode())
    if key is None or certificate is None:
        raise ValueError("it holds no key with a certificate")
    return key, [certificate, *chain]


def _install(context: ssl.SSLContext, identity: Identity) -> None:
    """Python reads keys only from files, so this one passes through the disk encrypted, under a throw-away password."""
    key, chain = identity
    password, pem = secrets.token_hex().encode(), serialization.Encoding.PEM
    with tempfile.NamedTemporaryFile() as file:
        encryption = serialization.BestAvailableEncryption(password)
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
        file.writelines(certificate.public_bytes(pem) for certificate in chain)
        file.flush()
        context.load_cert_chain(file.name, password=password)


def tls_context(config: ServerConfig) -> ssl.SSLContext:
    settings, context = config.settings, ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        if settings.keystore:
            _install(context, _from_keystore(config.home / settings.keystore, settings.keystore_pass))
        elif settings.certificate_file and settings.private_key_file:
            context.load_cert_chain(
                config.home / settings.certificate_file, config.home / settings.private_key_file, password=""
            )
        elif settings.certificate_file or settings.private_key_file:
            raise ConfigError("certificate_file and private_key_file must be given together")
        else:
            log.warning("No certificate is configured, so a self-signed one is used")
            _install(context, self_signed())
    except (OSError, ValueError) as error:
        pem_files = f"certificate_file={settings.certificate_file} with its key"
        what = f"keystore={settings.keystore}" if settings.keystore else pem_files
        raise ConfigError(f"cannot use {what}: {error}") from error
    return context
