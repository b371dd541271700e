"""`glovebox manifest`: a Gramine manifest that runs this installation's `glovebox serve`."""

import argparse
import ast
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from glovebox.cli.serve import check_workers, size
from glovebox.cli.tokens import TOKEN_VARIABLE, WORKER_TOKEN_VARIABLE
from glovebox.errors import EnclaveError, UnsupportedError

# Run in a fresh interpreter, whose path has no working directory.
_LOCATE = """
import sys
from glovebox.core import native
print(ascii((sys.path, native.module() and native.module().__file__)))
"""
# -S: no .pth file runs, so the module path is exactly PYTHONPATH.
_FLAGS = "-BPS"
_ENTRY = "glovebox.cli.measured"
# gramine-manifest fills this in with the folder of its own C library.
_RUNTIME = "{{ gramine.runtimedir() }}"
_IN_RUNTIME = re.compile(r"(ld-linux.*|lib(c|dl|m|mvec|pthread|resolv|rt|util))\.so[.0-9]*")
# Gramine's own threads, the listener, and the pool that shares large kernels.
_SPARE_THREADS = 64


class _Installation(NamedTuple):
    """What an enclave loads."""

    path: list[str]
    modules: list[str]
    core: str | None
    library_folders: list[str]
    files: list[str]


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
    found = _survey()
    text = _manifest(found, args.listen, args.memory, args.threads, args.worker)
    with atomic_write(args.output) as file:
        file.write(text.encode())
    print(
        f"Wrote {args.output}. Next:\n"
        f"  gramine-manifest {args.output} glovebox.manifest\n"
        "  gramine-sgx-sign --manifest glovebox.manifest --output glovebox.manifest.sgx\n"
        "  gramine-sgx glovebox\n"
        "Signing prints the measurement, which covers every file that the manifest trusts."
    )
    if not found.core:
        print("This installation has no C++ core, so the enclave will run on slower kernels.")


def _manifest(
    found: _Installation, listen: str, memory: int, threads: int, workers: list[str]
) -> str:
    from glovebox.enclave.server import MAX_CONNECTIONS, MAX_STRANGERS

    python = os.path.realpath(sys.executable)
    argv = [python, _FLAGS, "-m", _ENTRY, *(["--core", found.core] if found.core else [])]
    argv += ["--modules", " ".join(found.modules), "serve", "--listen", listen]
    argv += [word for address in workers for word in ("--worker", address)]
    tokens = [TOKEN_VARIABLE, WORKER_TOKEN_VARIABLE] if workers else [TOKEN_VARIABLE]
    # A client has a thread for its requests and one for heartbeats, and times a worker on a third.
    most_threads = 2 * (MAX_CONNECTIONS + MAX_STRANGERS + threads) + _SPARE_THREADS
    most_threads += MAX_CONNECTIONS if workers else 0
    environment = {
        "LD_LIBRARY_PATH": ":".join(["/lib", *found.library_folders]),
        **_python_variables(found.path),
        "OPENBLAS_NUM_THREADS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        "MALLOC_ARENA_MAX": "1",  # Or glibc reserves 64 MiB of the enclave for each thread.
        "TMPDIR": "/glovebox-tmp",
    }
    # A power of two, with room for temporary arrays, the interpreter and the threads' stacks.
    enclave_size = 1 << (max(2 * memory, memory + (1 << 30)) - 1).bit_length()
    files = sorted({python, *found.files})
    _check_names(files)
    # Mounting a folder shows its names. Of its files, only the trusted ones can be opened.
    paths = _outermost([*files, *found.path, *found.library_folders])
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
        f"sgx.max_threads = {most_threads}",
        "sgx.trusted_files = [",
        *(f"  {_toml('file:' + path)}," for path in trusted),
        "]",
    ]
    return "\n".join(lines) + "\n"


def _python_variables(path: list[str]) -> dict[str, str]:
    return {"PYTHONHOME": f"{sys.base_prefix}:{sys.base_exec_prefix}", "PYTHONPATH": ":".join(path)}


def _survey() -> _Installation:
    if sys.platform != "linux":
        raise UnsupportedError("a manifest must be written on Linux, with Glovebox installed")
    entries, core = _ask([sys.executable, "-P", "-c", _LOCATE])
    entries.append(Path(__file__).parents[2])  # An editable install may be on no path.
    path = list(dict.fromkeys(os.path.realpath(e) for e in entries if os.path.isdir(e)))
    _check_names(path)
    core = core and _in_real_folder(core)
    command = [os.path.realpath(sys.executable), _FLAGS, "-m", "glovebox.cli.survey"]
    command += [*(["--core", core] if core else []), "--modules", "", "serve"]
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
    modules, libraries, spawns = _ask(command, kept | _python_variables(path))
    if spawns:
        raise UnsupportedError(
            "this installation's enclave starts a subprocess, which the manifest forbids. "
            "threadpoolctl does so before version 3.7: upgrade it"
        )
    libraries = [
        _in_real_folder(file) for file in libraries if not _IN_RUNTIME.fullmatch(Path(file).name)
    ]
    files = [*modules.values(), *libraries]
    path = [entry for entry in path if any(Path(file).is_relative_to(entry) for file in files)]
    folders = {
        os.path.dirname(file) for file in libraries if not any(map(Path(file).is_relative_to, path))
    }
    # The entry runs as __main__, and must not be imported a second time.
    return _Installation(path, sorted(modules.keys() - {_ENTRY}), core, sorted(folders), files)


def _ask(command: list[str], environment: dict[str, str] | None = None) -> Any:
    """The value that another interpreter prints last."""
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise UnsupportedError(
            f"the enclave does not load in a fresh interpreter ({reason}); install Glovebox into "
            "an environment of its own"
        )
    return ast.literal_eval(done.stdout.splitlines()[-1])


def _in_real_folder(file: str) -> str:
    """The file keeps its name, even if it is a link: that is the name that will be opened."""
    return os.path.join(os.path.realpath(os.path.dirname(file)), os.path.basename(file))


def _check_names(paths: Iterable[str]) -> None:
    for path in paths:
        if re.search(r"\{[{%#]|:", path) or not path.isprintable():
            raise UnsupportedError(f"a manifest cannot name {path!r}; install to a plainer path")


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(set(paths)):
        if not any(map(Path(path).is_relative_to, kept)):
            kept.append(path)
    return kept


def _toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)
