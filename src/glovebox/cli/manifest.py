"""`glovebox manifest`: a Gramine manifest that runs this installation's `glovebox serve`."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from glovebox.cli.serve import WORKER_TOKEN_VARIABLE, check_workers, size
from glovebox.cli.trust import TOKEN_VARIABLE
from glovebox.errors import EnclaveError, UnsupportedError

# Run in a fresh interpreter, whose path has no working directory and whose libraries are those
# of an enclave.
_SURVEY = """
import json, sys, glovebox.cli.main, glovebox.enclave.server
with open("/proc/self/maps") as maps:
    mapped = [line.split(None, 5)[-1].strip() for line in maps]
print(json.dumps([sys.path, mapped]))
"""
# gramine-manifest fills this in with the folder of its own C library.
_RUNTIME = "{{ gramine.runtimedir() }}"
# Gramine's own threads, the listener, and the pool that shares large kernels.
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
    text = _manifest(args.listen, args.memory, args.threads, args.worker)
    with atomic_write(args.output) as file:
        file.write(text.encode())
    print(
        f"Wrote {args.output}. Next:\n"
        f"  gramine-manifest {args.output} glovebox.manifest\n"
        "  gramine-sgx-sign --manifest glovebox.manifest --output glovebox.manifest.sgx\n"
        "  gramine-sgx glovebox\n"
        "Signing prints the measurement, which covers every file that the manifest trusts."
    )


def _manifest(listen: str, memory: int, threads: int, workers: list[str]) -> str:
    from glovebox.enclave.server import MAX_CONNECTIONS, MAX_STRANGERS

    python = os.path.realpath(sys.executable)
    modules, libraries = _survey()
    paths = _outermost([python, *modules, *libraries])
    # -S: no .pth file runs, so the path is exactly the one below.
    argv = [python, "-BPS", "-m", "glovebox", "serve", "--listen", listen]
    argv += [word for address in workers for word in ("--worker", address)]
    tokens = [TOKEN_VARIABLE, WORKER_TOKEN_VARIABLE] if workers else [TOKEN_VARIABLE]
    # A client has a thread for its requests and one for heartbeats, and times a worker on a third.
    most_threads = 2 * (MAX_CONNECTIONS + MAX_STRANGERS + threads) + _SPARE_THREADS
    most_threads += MAX_CONNECTIONS if workers else 0
    environment = {
        "LD_LIBRARY_PATH": ":".join(["/lib", *libraries]),
        "PYTHONHOME": f"{sys.base_prefix}:{sys.base_exec_prefix}",
        "PYTHONPATH": ":".join(modules),
        "OPENBLAS_NUM_THREADS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        "MALLOC_ARENA_MAX": "1",  # Or glibc reserves 64 MiB of the enclave for each thread.
        "TMPDIR": "/glovebox-tmp",
    }
    # A power of two, with room for temporary arrays, the interpreter and the threads' stacks.
    enclave_size = 1 << (max(2 * memory, memory + (1 << 30)) - 1).bit_length()
    mounts = [("/lib", _RUNTIME), *((path, path) for path in paths)]
    trusted = [f"{_RUNTIME}/", *(path + "/" * os.path.isdir(path) for path in paths)]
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
        "",
        "sgx.debug = false",
        'sgx.remote_attestation = "dcap"',
        f'sgx.enclave_size = "{enclave_size >> 30}G"',
        f"sgx.max_threads = {most_threads}",
        "sgx.trusted_files = [",
        *(f"  {_toml('file:' + path)}," for path in trusted),
        "]",
    ]
    return "\n".join(lines) + "\n"


def _survey() -> tuple[list[str], list[str]]:
    """The enclave's module path, and the folders of the shared libraries that lie outside it."""
    found = subprocess.run([sys.executable, "-P", "-c", _SURVEY], capture_output=True)
    if found.returncode:
        raise UnsupportedError("a manifest must be written on Linux, with Glovebox installed")
    entries, mapped = json.loads(found.stdout.splitlines()[-1])
    entries.append(Path(__file__).parents[2])  # An editable install may be on no path.
    modules = list(dict.fromkeys(os.path.realpath(e) for e in entries if os.path.exists(e)))
    libraries = {
        os.path.dirname(path)
        for path in mapped
        if re.search(r"\.so[.0-9]*$", path) and not any(map(Path(path).is_relative_to, modules))
    }
    return modules, sorted(libraries)


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(set(paths)):
        if re.search(r"\{[{%#]|:", path) or not path.isprintable():
            raise UnsupportedError(f"a manifest cannot name {path!r}; install to a plainer path")
        if not any(map(Path(path).is_relative_to, kept)):
            kept.append(path)
    return kept


def _toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)
