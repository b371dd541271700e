"""TLS 1.3, bound to a key that the server makes at start-up and a client pins by fingerprint."""

import contextlib
import datetime
import hashlib
import ipaddress
import os
import re
import socket
import ssl
import tempfile
import threading
from collections.abc import Iterator

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from glovebox.errors import EnclaveError


def fingerprint(certificate: bytes) -> str:
    """The SHA-256 of a DER certificate, in hex."""
    return hashlib.sha256(certificate).hexdigest()


def server_context() -> tuple[ssl.SSLContext, str]:
    """A context with a fresh key, and that key's fingerprint."""
    key = ed25519.Ed25519PrivateKey.generate()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "glovebox")])
    # The dates mean nothing: clients pin the key, and an enclave cannot trust its clock.
    start, end = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end).sign(
        key, None
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    # `ssl` loads keys only from files. The file is encrypted, and its password stays in memory.
    password = os.urandom(32).hex().encode()
    pem, protection = serialization.Encoding.PEM, serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile() as file:
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, protection))
        file.write(certificate.public_bytes(pem))
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context, fingerprint(certificate.public_bytes(serialization.Encoding.DER))


def connect(address: str, timeout: float) -> tuple[ssl.SSLSocket, str]:
    """A connection, and the fingerprint of its peer, which the caller must check before use."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with socket.create_connection(parse_address(address), timeout) as plain:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        secure = context.wrap_socket(plain)
    return secure, fingerprint(secure.getpeercert(binary_form=True) or b"")


@contextlib.contextmanager
def deadline(secure: ssl.SSLSocket, seconds: float) -> Iterator[None]:
    """Hang up if the block lasts longer. A socket's timeout would start again with each byte."""

    def hang_up() -> None:
        with contextlib.suppress(OSError):
            # SSLSocket.shutdown would also drop the TLS layer, under the thread that is using it.
            socket.socket.shutdown(secure, socket.SHUT_RDWR)

    timer = threading.Timer(seconds, hang_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def parse_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([\w.-]+)):([0-9]{1,5})", str(address), re.ASCII)
    if found is None or int(found[3]) > 65535:
        raise EnclaveError(f"{address!r} is not an address; write HOST:PORT, as in 127.0.0.1:7000")
    return found[1] or found[2], int(found[3])


def is_loopback(host: str) -> bool:
    """Whether this is a loopback IP address. A name is not: it could resolve to anything."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
