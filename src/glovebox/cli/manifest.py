"""`glovebox manifest`: a Gramine manifest that runs this installation's `glovebox serve`."""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from glovebox.cli.installation import (
    ENTRY_MODULE,
    PYTHON_FLAGS,
    Installation,
    check_paths,
    inspect_installation,
    python_variables,
)
from glovebox.cli.serve import size
from glovebox.cli.tokens import TOKEN_VARIABLE, WORKER_TOKEN_VARIABLE
from glovebox.cli.worker_options import check_workers
from glovebox.errors import EnclaveError

# gramine-manifest fills this in with the folder of its own C library.
_RUNTIME = "{{ gramine.runtimedir() }}"
# Gramine's own threads, the listener, and the thread pool of large kernels.
_SPARE_THREADS = 64


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write a Gramine manifest that runs this installation's enclave in Intel SGX"
    parser = subparsers.add_parser("manifest", help=summary, description=summary)
    parser.add_argument(
        "--listen",
        default="127.0.0.1:7000",
        metavar="IP:PORT",
        help="where the enclave will listen (default: %(default)s)",
    )
    parser.add_argument(
        "--memory",
        type=size,
        default="2G",
        metavar="SIZE",
        help="as for serve; the SGX enclave is at least twice as large (default: %(default)s)",
    )
    parser.add_argument(
        "--threads",
        type=int,
        choices=range(1, 65),
        default=4,
        metavar="N",
        help="how many threads share one computation, up to 64 (default: %(default)s)",
    )
    parser.add_argument(
        "--worker",
        action="append",
        default=[],
        metavar="IP:PORT",
        help="as for serve; the addresses become part of the measurement",
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="TEMPLATE", help="the file to write"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    import ipaddress

    from glovebox.sealed.files import atomic_write
    from glovebox.wire.tls import parse_address

    check_workers(args.worker)
    for flag, address in [("--listen", args.listen), *(("--worker", at) for at in args.worker)]:
        try:
            ipaddress.ip_address(parse_address(address)[0])
        except ValueError:
            raise EnclaveError(
                f"the enclave cannot look names up; give {flag} an IP address"
            ) from None
    installation = inspect_installation()
    text = _manifest(installation, args.listen, args.memory, args.threads, args.worker)
    with atomic_write(args.output) as file:
        file.write(text.encode())
    print(
        f"Wrote {args.output}. Next:\n"
        f"  gramine-manifest {args.output} glovebox.manifest\n"
        "  gramine-sgx-sign --manifest glovebox.manifest --output glovebox.manifest.sgx\n"
        "  gramine-sgx glovebox\n"
        "Signing prints the measurement, which covers every file that the manifest trusts."
    )
    if not installation.core:
        print("This installation has no C++ core, so the enclave is slow and not constant-time.")


def _manifest(
    installation: Installation, listen: str, memory: int, threads: int, workers: list[str]
) -> str:
    from glovebox.enclave.server import MAX_CONNECTIONS, MAX_HANDSHAKES

    python = os.path.realpath(sys.executable)
    argv = [
        python,
        PYTHON_FLAGS,
        "-m",
        ENTRY_MODULE,
        *(["--core", installation.core] if installation.core else []),
    ]
    argv += ["--modules", " ".join(installation.modules), "serve", "--listen", listen]
    argv += [word for address in workers for word in ("--worker", address)]
    tokens = [TOKEN_VARIABLE, WORKER_TOKEN_VARIABLE] if workers else [TOKEN_VARIABLE]
    # A client has a thread for its requests and one for heartbeats, and times a worker on a third.
    max_threads = 2 * (MAX_CONNECTIONS + MAX_HANDSHAKES + threads) + _SPARE_THREADS
    max_threads += MAX_CONNECTIONS if workers else 0
    environment = {
        "LD_LIBRARY_PATH": ":".join(["/lib", *installation.library_folders]),
        **python_variables(installation.path),
        "OPENBLAS_NUM_THREADS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        "MALLOC_ARENA_MAX": "1",  # Otherwise glibc reserves 64 MiB of the enclave for each thread.
        "TMPDIR": "/glovebox-tmp",
    }
    # A power of two, with room for temporary arrays, the interpreter and the threads' stacks.
    enclave_size = 1 << (max(2 * memory, memory + (1 << 30)) - 1).bit_length()
    files = sorted({python, *installation.files})
    check_paths(files)
    # Mounting a folder shows its names. Of its files, only the trusted ones can be opened.
    paths = _outermost([*files, *installation.path, *installation.library_folders])
    mounts = [("/lib", _RUNTIME), *((path, path) for path in paths)]
    trusted = [f"{_RUNTIME}/", *files]
    lines = [
        "# Written by `glovebox manifest`, as input for gramine-manifest (Gramine 1.9).",
        f"libos.entrypoint = {_toml(python)}",
        f"loader.argv = {_toml([*argv, '--memory', str(memory)])}",
        'loader.log_level = "error"',
        *(f"loader.env.{name} = {_toml(value)}" for name, value in environment.items()),
        "# The host supplies only access tokens. Their values are no part of the measurement.",
        *(f"loader.env.{name} = {{ passthrough = true }}" for name in tokens),
        "",
        "fs.mounts = [",
        *(f"  {{ path = {_toml(at)}, uri = {_toml('file:' + source)} }}," for at, source in mounts),
        "  # The TLS key passes through a file, which must stay inside the enclave.",
        f'  {{ type = "tmpfs", path = {_toml(environment["TMPDIR"])} }},',
        "]",
        "",
        'sys.stack.size = "2M"',
        "sys.enable_sigterm_injection = true",
        "sys.disallow_subprocesses = true",
        "",
        "sgx.debug = false",
        'sgx.remote_attestation = "dcap"',
        f'sgx.enclave_size = "{enclave_size >> 30}G"',
        f"sgx.max_threads = {max_threads}",
        "sgx.trusted_files = [",
        *(f"  {_toml('file:' + path)}," for path in trusted),
        "]",
    ]
    return "\n".join(lines) + "\n"


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(set(paths)):
        if not any(map(Path(path).is_relative_to, kept)):
            kept.append(path)
    return kept


def _toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)
