"""The fields of an SEV-SNP report, and the checks on them that no option can waive."""

from glovebox.errors import AttestationError

SIGNED_SIZE = 0x2A0
_SIZE = 1184
_VERSIONS = range(2, 6)
_ECDSA_P384_SHA384 = 1
_VCEK, _VLEK = 0, 1

# The byte that holds each part of a TCB.
_TCB_BYTES = {"bootloader": 0, "tee": 1, "snp": 6, "microcode": 7}
_TURIN_TCB_BYTES = {"fmc": 0, "bootloader": 1, "tee": 2, "snp": 3, "microcode": 7}
_TCB_OFFSETS = {"reported": 0x180, "committed": 0x1E0, "current": 0x38, "launch": 0x1F0}
# CPUID family and models. Bergamo and Siena, from model 0xA0, are certified under Genoa's root.
_PROCESSORS = {
    "Milan": (0x19, {*range(0x10)}),
    "Genoa": (0x19, {*range(0x10, 0x20), *range(0xA0, 0xB0)}),
    "Turin": (0x1A, {*range(0x12)}),
}
# The platform info has reserved bits too, but a real Turin sets one of them.
_RESERVED = (0x49, 0x50), (0x18B, 0x1A0), (0x1EB, 0x1EC), (0x1EF, 0x1F0), (0x208, SIGNED_SIZE)
_SIGNATURE_END = 0x330
_POLICY_BITS, _POLICY_ONE = 26, 1 << 17


def check_format(data: bytes) -> None:
    """Refuse a report whose signature we cannot check, and say why."""
    if len(data) != _SIZE:
        raise AttestationError("the evidence is not a well-formed SEV-SNP report")
    if (version := _integer(data, 0, 4)) not in _VERSIONS:
        raise AttestationError(
            f"the SEV-SNP report has version {version}, and Glovebox knows the fields of versions "
            f"{_VERSIONS[0]} to {_VERSIONS[-1]} only. Look for a newer Glovebox"
        )
    key, masked = data[0x48] >> 2 & 7, data[0x48] & 2
    if key == _VLEK:
        raise AttestationError(
            "the report names a cloud provider's key (VLEK) as its signer, as on AWS's shared "
            "hosts. Glovebox verifies only the chip's own key (VCEK), so no collateral will help. "
            "Run the enclave on a host that signs with the VCEK"
        )
    if key != _VCEK or masked:
        raise AttestationError(
            "the report is not signed by the chip's key (VCEK). The host's operator must let "
            "guests use that key"
        )
    if (algorithm := _integer(data, 0x34, 4)) != _ECDSA_P384_SHA384:
        raise AttestationError(
            f"the report has signature algorithm {algorithm}, and Glovebox knows only ECDSA P-384 "
            "with SHA-384. Look for a newer Glovebox"
        )


class Report:
    """A parsed report. `product`, from the root certificate, decides the layout of a TCB."""

    def __init__(self, data: bytes, product: str) -> None:
        self._data, self._product = data, product
        self.version = _integer(data, 0, 4)
        self.policy, self.platform_info = _integer(data, 0x08, 8), _integer(data, 0x40, 8)
        self.vmpl = _integer(data, 0x30, 4)
        self.report_data, self.measurement = data[0x50:0x90], data[0x90:0xC0]
        self.chip_id = data[0x1A0 : 0x1A8 if product == "Turin" else 0x1E0]
        positions = _TURIN_TCB_BYTES if product == "Turin" else _TCB_BYTES
        self.tcbs = {
            kind: {name: data[offset + position] for name, position in positions.items()}
            for kind, offset in _TCB_OFFSETS.items()
        }
        self.mitigations = {
            kind: _integer(data, offset, 8) if self.version >= 5 else 0
            for kind, offset in (("current", 0x200), ("launch", 0x1F8))
        }

    def check_consistency(self) -> None:
        data = self._data
        cpuid = data[0x188:0x18B]
        if (
            self.policy >> _POLICY_BITS
            or not self.policy & _POLICY_ONE
            or data[0x48] >> 5
            or any(any(data[start:stop]) for start, stop in (*_RESERVED, (_SIGNATURE_END, _SIZE)))
            or (self.version < 3 and any(cpuid))
        ):
            raise AttestationError(
                "the report uses a reserved field or policy bit, which may allow something that "
                "Glovebox cannot judge. Look for a newer Glovebox"
            )
        family, models = _PROCESSORS[self._product]
        if self.version >= 3 and (cpuid[0] != family or cpuid[1] not in models):
            raise AttestationError(
                f"the report is from a processor of family {cpuid[0]:#x}, model {cpuid[1]:#x}, "
                f"but its certificates are for {self._product}. Do not trust this platform"
            )
        current = self.tcbs["current"]
        for kind in "reported", "committed":
            if any(level > current[name] for name, level in self.tcbs[kind].items()):
                raise AttestationError(
                    f"the platform's {kind} TCB ({describe(self.tcbs[kind])}) is above the one "
                    f"that it runs ({describe(current)}). Do not trust this platform"
                )
        # Build, minor and major version, in that order.
        if _integer(data, 0x1EC, 3) > _integer(data, 0x1E8, 3):
            raise AttestationError(
                "the platform runs older firmware than it has committed to. Do not trust it"
            )


def describe(tcb: dict[str, int]) -> str:
    return ",".join(f"{name}={level}" for name, level in tcb.items())


def _integer(data: bytes, offset: int, size: int) -> int:
    return int.from_bytes(data[offset : offset + size], "little")
