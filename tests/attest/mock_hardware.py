"""A made-up AMD chip, and folders that act like Linux's and Gramine's attestation devices.

As a program: `mock_hardware.py FOLDER [FLAGS]` is `glovebox serve` on the chip saved in FOLDER.
"""

import datetime
import struct
import sys
from pathlib import Path, PosixPath

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding

MEASUREMENT = bytes(range(48)).hex()
CHIP_ID = bytes(range(100, 164))
TCB = bytes([3, 1, 0, 0, 0, 0, 20, 200])
EXTENSIONS = {
    "3.1": b"\2\1\3",
    "3.2": b"\2\1\1",
    "3.3": b"\2\1\x14",
    "3.8": b"\2\2\0\xc8",
    "4": CHIP_ID,
}


def new_key():
    return ec.generate_private_key(ec.SECP384R1())


def certify(subject, key, issuer, issuer_key, extensions=()):
    names = [x509.Name.from_rfc4514_string(f"CN={name}") for name in (issuer, subject)]
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2200, 1, 1)
    builder = x509.CertificateBuilder(*names, key.public_key(), 1, *dates)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(issuer_key, hashes.SHA384())


def amd_extension(arc, value):
    return x509.UnrecognizedExtension(x509.ObjectIdentifier(f"1.3.6.1.4.1.3704.1.{arc}"), value)


def table_of(*certificates):
    entries, body = b"", b""
    for der in certificates:
        entries += struct.pack("<16sII", b"any", 24 * (len(certificates) + 1) + len(body), len(der))
        body += der
    return entries + bytes(24) + body


# Each field's offset, format and usual value. Other TCBs are the reported one unless given.
FIELDS = {
    "version": (0, "I", 5),
    "policy": (0x08, "Q", 0x30000),
    "vmpl": (0x30, "I", 0),
    "algorithm": (0x34, "I", 1),
    "current": (0x38, "8s", None),
    "platform": (0x40, "Q", 0x21),
    "signer": (0x48, "I", 0),
    "tcb": (0x180, "8s", TCB),
    "cpuid": (0x188, "3s", b"\x19\1\1"),
    "chip_id": (0x1A0, "64s", CHIP_ID),
    "committed": (0x1E0, "8s", None),
    "firmware": (0x1E8, "3s", bytes([20, 55, 1])),
    "committed_firmware": (0x1EC, "3s", bytes([20, 55, 1])),
    "launch": (0x1F0, "8s", None),
    "launch_mitigations": (0x1F8, "Q", 0x0B),
    "mitigations": (0x200, "Q", 0x0B),
}


def sign_report(key, data, stray_byte=None, **fields):
    assert fields.keys() <= FIELDS.keys()
    body = bytearray(0x2A0)
    for name, (offset, form, usual) in FIELDS.items():
        value = fields.get(name, fields.get("tcb", TCB) if usual is None else usual)
        struct.pack_into(f"<{form}", body, offset, value)
    struct.pack_into("64s48s", body, 0x50, data, bytes.fromhex(MEASUREMENT))
    if stray_byte is not None:
        body[stray_byte] = 1
    r, s = decode_dss_signature(key.sign(bytes(body), ec.ECDSA(hashes.SHA384())))
    return (bytes(body) + r.to_bytes(72, "little") + s.to_bytes(72, "little")).ljust(1184, b"\0")


class Chip:
    def __init__(self, extensions=EXTENSIONS):
        root, middle, self.key = new_key(), new_key(), new_key()
        extensions = [amd_extension(*pair) for pair in extensions.items()]
        self.chain = [
            certify("chip", self.key, "middle", middle, extensions),
            certify("middle", middle, "root", root),
            certify("root", root, "root", root),
        ]
        self._root_key = root
        self.root = self.chain[-1].fingerprint(hashes.SHA256()).hex()
        self.ders = [link.public_bytes(Encoding.DER) for link in self.chain]
        self.pem = b"".join(link.public_bytes(Encoding.PEM) for link in self.chain)
        self.table = table_of(*self.ders)

    def crl(self, *serials, until=2200):
        """The root's revocation list. Every certificate here has the serial number 1."""
        start, end = datetime.datetime(2020, 1, 1), datetime.datetime(until, 1, 1)
        revoked = [x509.RevokedCertificateBuilder(serial, start).build() for serial in serials]
        builder = x509.CertificateRevocationListBuilder(
            self.chain[-1].subject, start, end, revoked_certificates=revoked
        )
        return builder.sign(self._root_key, hashes.SHA384()).public_bytes(Encoding.PEM)

    def save(self, folder):
        (folder / "key").write_text(str(self.key.private_numbers().private_value))
        (folder / "table").write_bytes(self.table)


def configfs(folder, provider, sign, table=b"", writes=1):
    """A path under which new folders fill themselves, as they do in configfs."""

    class Device(PosixPath):
        def mkdir(self):
            Path(self).mkdir()
            Path(self, "provider").write_text(f"{provider}\n")
            Path(self, "generation").write_text("0\n")

        def write_bytes(self, data):
            assert self.name == "inblob"
            Path(self.parent, "outblob").write_bytes(sign(data))
            Path(self.parent, "generation").write_text(f"{writes}\n")
            if provider == "sev_guest":
                Path(self.parent, "auxblob").write_bytes(table)

        def rmdir(self):
            for file in Path(self).iterdir():
                file.unlink()
            Path(self).rmdir()

    return Device(folder)


def gramine(folder, kind, sign):
    class Device(PosixPath):
        def write_bytes(self, data):
            assert self.name == "user_report_data"
            Path(folder, "quote").write_bytes(sign(data))

    Path(folder, "attestation_type").write_text(kind)
    return Device(folder)


def serve(folder, flags):
    from glovebox.attest import devices
    from glovebox.cli.main import main

    key = ec.derive_private_key(int((folder / "key").read_text()), ec.SECP384R1())
    table = (folder / "table").read_bytes()
    devices.GRAMINE = devices.SYS_CLASS = folder / "absent"
    devices.SNP_INTERVAL_SECONDS = 0.01
    devices.TSM = configfs(folder, "sev_guest", lambda data: sign_report(key, data), table)
    return main(["serve", *flags])


if __name__ == "__main__":
    sys.exit(serve(Path(sys.argv[1]), sys.argv[2:]))
