"""Rates of sealing and loading arrays, beside the machine's raw AES-GCM rate and other floors."""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from grants import grant
from timing import in_turn, machine

import glovebox as gb

# Small enough to stay resident, so that loading includes storing it.
SIZE = 120 << 20
CHUNK = 1 << 20


def run(rounds: int) -> None:
    random = np.random.default_rng(0)
    wide = random.random((SIZE // 4096, 1024), np.float32)
    tables = {
        "one array": {"x": wide},
        "30 columns": {f"c{i}": random.random(SIZE // 240) for i in range(30)},
    }
    data, output = wide.reshape(-1).view(np.uint8).data, bytearray(CHUNK + 16)
    cipher = AESGCM(os.urandom(32))

    def raw() -> None:
        for start in range(0, SIZE, CHUNK):
            nonce = start.to_bytes(12, "little")
            cipher.encrypt_into(nonce, data[start : start + CHUNK], None, output)

    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        key = Path(folder, "owner.key")
        gb.owner.keygen(key)
        drafts: list[Path] = []

        def draft() -> Path:
            """A new name each time: freeing an old file's blocks is no part of writing one."""
            drafts.append(Path(folder, f"draft{len(drafts)}"))
            return drafts[-1]

        def write() -> None:
            with draft().open("wb") as file:
                file.write(data)
                os.fsync(file.fileno())

        def send() -> None:
            for piece in np.split(np.frombuffer(data, np.uint8), SIZE // (4 * CHUNK)):
                box._session.request({"type": "memory", "data": piece})

        sides = {"raw AES-256-GCM, one core": raw, "floor: write and sync a file": write}
        for name, table in tables.items():
            sides[f"`seal`, {name}"] = lambda table=table: gb.owner.seal(table, key, draft())
        sides["floor: TLS to the enclave, which drops it"] = send
        sides["floor: fill fresh memory"] = wide.copy
        sides["`encrypt`"] = lambda: box.encrypt(wide)
        for name, table in tables.items():
            gb.owner.seal(table, key, path := Path(folder, name))
            sides[f"`load`, {name}"] = functools.partial(
                box.load, path, grant=grant(box, path, key)
            )
        seconds = in_turn(sides, min(rounds, 5))

    print(f"Sealing and loading {SIZE >> 20} MiB in {tempfile.gettempdir()}, on {machine()}\n")
    print("| Work | MB/s | Share of the raw rate |\n|---|---|---|")
    for name, taken in seconds.items():
        print(
            f"| {name} | {SIZE / taken / 1e6:,.0f} | {next(iter(seconds.values())) / taken:.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    run(parser.parse_args().rounds)
