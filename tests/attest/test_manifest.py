"""The Gramine manifest. Gramine itself does not run here."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest

import glovebox as gb
from glovebox.cli.main import main
from glovebox.core import native

TOKEN = os.urandom(16).hex()
PACKAGE = Path(gb.__file__).resolve().parent


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("gramine") / "glovebox.manifest.template"
    flags = ["--listen", "127.0.0.1:0", "--memory", "3G", "--threads", "2"]
    assert main(["manifest", *flags, "-o", str(path)]) == 0
    return path.read_text()


def trusted(manifest):
    runtime, *files = (uri.removeprefix("file:") for uri in manifest["sgx"]["trusted_files"])
    assert runtime == "{{ gramine.runtimedir() }}/"
    return list(map(Path, files))


@contextlib.contextmanager
def started(manifest, root, hidden=None):
    """Runs the manifest's command on a tree of links to the trusted files, and to nothing else."""
    for file in trusted(manifest):
        if not (hidden and file.match(hidden)):
            (link := root / file.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    python, *argv = manifest["loader"]["argv"]
    argv = [f"{root}{word}" if word.startswith("/") else word for word in argv]
    env = manifest["loader"]["env"] | {"GLOVEBOX_TOKEN": TOKEN, "TMPDIR": str(root)}
    for name in "PYTHONHOME", "PYTHONPATH", "LD_LIBRARY_PATH":
        env[name] = ":".join(f"{root}{path}" for path in env[name].split(":"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, *argv], env=env, cwd=root, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_is_for_production(text):
    manifest = tomllib.loads(text)
    loader, sgx = manifest["loader"], manifest["sgx"]
    assert sgx["debug"] is False
    assert (sgx["remote_attestation"], sgx["enclave_size"]) == ("dcap", "8G")
    assert sgx["max_threads"] > 128
    assert manifest["sys"]["stack"]["size"] == "2M"
    assert (loader["log_level"], loader["env"]["OPENBLAS_NUM_THREADS"]) == ("error", "2")
    assert [k for k, v in loader["env"].items() if not isinstance(v, str)] == ["GLOVEBOX_TOKEN"]
    assert {"type": "tmpfs", "path": loader["env"]["TMPDIR"]} in manifest["fs"]["mounts"]
    assert set(loader) == {"argv", "env", "log_level"}
    assert set(manifest["fs"]) == {"mounts"}
    assert not re.search("insecure|allowed_files|thread_num|nonpie_binary|require_avx", text)
    assert manifest["sys"]["disallow_subprocesses"] is True


def test_it_lists_single_files_that_the_enclave_loads(text):
    manifest = tomllib.loads(text)
    files, mounts = trusted(manifest), [mount["path"] for mount in manifest["fs"]["mounts"]]
    assert all(file.is_file() and any(map(file.is_relative_to, mounts)) for file in files)
    assert Path(manifest["libos"]["entrypoint"]) in files
    assert PACKAGE / "enclave" / "policy.py" in files
    assert len(files) < 1000
    unused = {"client", "owner", "keras", "tensorflow", "pyarrow", "tkinter", "__pycache__"}
    assert [file for file in files if unused.intersection(file.parts[-3:])] == []


def test_it_trusts_no_code_of_the_owner_the_host_or_another_command(text):
    files = [file for file in trusted(tomllib.loads(text)) if file.is_relative_to(PACKAGE)]
    modules = {file.relative_to(PACKAGE).as_posix().removesuffix(".py") for file in files}
    commands = {name.removeprefix("cli/") for name in modules if name.startswith("cli/")}
    assert commands == {"__init__", "measured", "serve", "tokens", "worker_options"}
    owners = "sealed/owner_", "sealed/files", "sealed/ledger", "attest/verify"
    hosts = "api", "host", "ops/", "nn/", "linalg/", "core/secret", "core/autodiff"
    assert [name for name in modules if name.startswith((*owners, *hosts))] == []


def test_its_command_serves_from_the_trusted_files_alone(text, tmp_path):
    manifest, x = tomllib.loads(text), np.array([[4.0, 1.0], [1.0, 3.0]])
    (tmp_path / "t.csv").write_text("a,b\n1,x\n2,y\n6,x\n")
    key, sealed, grant = (str(tmp_path / name) for name in ("key", "sealed", "grant"))
    assert main(["keygen", "-o", key]) == 0
    assert main(["seal", str(tmp_path / "t.csv"), "--key", key, "-o", sealed]) == 0
    (tmp_path / "token").write_text(TOKEN)
    with started(manifest, tmp_path / "root") as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        _, _, address, _, fingerprint = line.split()
        flags = ["--enclave", address, "--trust-key", fingerprint, "--key", key, "-o", grant]
        assert main(["grant", sealed, *flags, "--token-file", str(tmp_path / "token")]) == 0
        with gb.Enclave.connect(address, trust_key=fingerprint, token=TOKEN) as box:
            secret = box.encrypt(x)
            np.testing.assert_allclose(box.decrypt(gb.linalg.inv(secret)), np.linalg.inv(x))
            np.testing.assert_allclose(box.decrypt(gb.erf(secret - 1))[0], [0.9999779, 0], 1e-6)
            doubled = box.load(sealed, grant=grant)["a"] * 2
            box.export({"doubled": doubled}, tmp_path / "result")
        mapped = {Path(area.path) for area in psutil.Process(process.pid).memory_maps()}
    assert gb.owner.open(tmp_path / "result", key)["doubled"].tolist() == [2, 4, 12]
    libraries = {file for file in mapped if ".so" in file.suffixes}
    others = libraries - {file.resolve() for file in trusted(manifest)}
    assert libraries > others
    # Gramine brings a C library of its own.
    assert all(re.match(r"ld-|lib(c|dl|m|pthread|rt|util)[-.]", file.name) for file in others)
    assert any(file.name.startswith("_native.") for file in libraries) == bool(native.module())


@pytest.mark.parametrize(
    ("hidden", "words"),
    [
        ("glovebox/_native.*", "the C++ core"),
        ("threadpoolctl.py", "the module threadpoolctl"),  # It is imported only when needed.
        ("glovebox/enclave/__init__.py", "the module glovebox.enclave,"),
    ],
)
def test_it_does_not_start_without_a_file_that_it_measured(text, tmp_path, hidden, words):
    if "native" in hidden and not native.module():
        pytest.skip("no C++ core")
    with started(tomllib.loads(text), tmp_path, hidden) as process:
        assert process.stdout.readline() == ""
        assert f"cannot load {words}" in process.stderr.read()
        assert process.wait() == 1


def manifest_of_a_changed_copy(folder, monkeypatch, addition):
    """The copy's server has one more piece of code."""
    copy = shutil.copytree(PACKAGE, folder / "glovebox", ignore=shutil.ignore_patterns("*.pyc"))
    (copy / "enclave" / "late.py").write_text("def later():\n    import colorsys\n")
    with open(copy / "enclave" / "server.py", "a") as file:
        file.write(addition)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return main(["manifest", "-o", str(folder / "out")])


def test_imports_inside_functions_are_followed(tmp_path, monkeypatch):
    addition = "def unused():\n    from glovebox.enclave import late\n    return np.fft\n"
    assert manifest_of_a_changed_copy(tmp_path, monkeypatch, addition) == 0
    argv = tomllib.loads((tmp_path / "out").read_text())["loader"]["argv"]
    modules = argv[argv.index("--modules") + 1].split()
    assert {"glovebox.enclave.late", "colorsys", "numpy.fft"} <= set(modules)


def test_an_enclave_that_needs_a_subprocess_is_refused(tmp_path, monkeypatch, capsys):
    addition = f"import subprocess\nsubprocess.run([{sys.executable!r}, '-V'])\n"
    assert manifest_of_a_changed_copy(tmp_path, monkeypatch, addition) == 1
    assert "starts a subprocess" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_host_name_is_refused(tmp_path, capsys):
    assert main(["manifest", "--listen", "localhost:7000", "-o", str(tmp_path / "out")]) == 1
    assert "IP address" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
