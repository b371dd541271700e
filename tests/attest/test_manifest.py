"""The Gramine manifest. Gramine itself does not run here."""

import os
import re
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pytest

import glovebox as gb
from glovebox.cli.main import main


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("gramine") / "glovebox.manifest.template"
    flags = ["--listen", "127.0.0.1:0", "--memory", "3G", "--threads", "2"]
    assert main(["manifest", *flags, "-o", str(path)]) == 0
    return path.read_text()


def trusts(manifest, path):
    trusted = [uri.removeprefix("file:") for uri in manifest["sgx"]["trusted_files"]]
    assert {mount.get("uri") for mount in manifest["fs"]["mounts"]} >= {
        f"file:{name.rstrip('/')}" for name in trusted
    }
    return any(map(Path(path).resolve().is_relative_to, trusted))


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
    python = manifest["libos"]["entrypoint"]
    for path in python, gb.__file__, np.__file__, sysconfig.get_path("stdlib"):
        assert trusts(manifest, path)
    assert all(trusts(manifest, path) for path in loader["env"]["PYTHONPATH"].split(":"))


def test_its_command_serves_with_its_environment_and_only_trusted_libraries(text, tmp_path):
    manifest = tomllib.loads(text)
    loader, token = manifest["loader"], os.urandom(16).hex()
    env = loader["env"] | {"GLOVEBOX_TOKEN": token, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(loader["argv"], env=env, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            _, _, address, _, key = process.stdout.readline().decode().split()
            with gb.Enclave.connect(address, trust_key=key, token=token) as box:
                assert box.decrypt(gb.linalg.inv(box.encrypt([[4.0]]))) == 0.25
            mapped = [area.path for area in psutil.Process(process.pid).memory_maps()]
        finally:
            process.kill()
    libraries = [path for path in mapped if ".so" in path]
    assert libraries
    assert [path for path in libraries if not trusts(manifest, path)] == []


def test_a_host_name_is_refused(tmp_path, capsys):
    assert main(["manifest", "--listen", "localhost:7000", "-o", str(tmp_path / "out")]) == 1
    assert "IP address" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
