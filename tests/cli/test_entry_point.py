"""What the `glovebox` command imports, and that this makes no difference to its messages."""

import subprocess
import sys

import pytest

from glovebox.cli import main as entry
from glovebox.cli.commands import COMMANDS

# Starts a server as its first argument says, and prints its modules instead of accepting clients.
SERVING = """
import runpy, sys
from glovebox.enclave.server import Server
Server.serve = lambda self: print(*sys.modules)
module = sys.argv.pop(1)
if module == "script":
    from glovebox.cli.main import main
    sys.exit(main())
runpy.run_module(module, run_name="__main__")
"""
FORMATS = {"arrays", "checkpoint", "fields", "grant", "header", "keys", "records", "table"}


@pytest.mark.parametrize(
    ("words", "commands"),
    [
        (["glovebox"], {"main", "serve", "tokens"}),
        (["script"], {"main", "serve", "tokens"}),
        (["glovebox.cli.measured", "--modules", ""], {"serve", "tokens"}),
    ],
)
def test_a_served_enclave_loads_no_code_of_the_owner_or_the_host(words, commands):
    loaded = subprocess.check_output([sys.executable, "-c", SERVING, *words, "serve"], text=True)

    def under(package):
        return {name.removeprefix(package) for name in loaded.split() if name.startswith(package)}

    assert under("glovebox.cli.") == commands
    assert under("glovebox.sealed.") == FORMATS
    assert under("glovebox.attest.") == {"devices", "evidence"}
    others = {"owner", "client", "worker", "rows", "frame", "host", "training", "tensorflow"}
    assert others.isdisjoint(under("glovebox."))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("flags", [["--help"], ["--no-such-flag"]])
def test_a_command_alone_says_what_it_says_among_the_others(command, flags, capsys):
    status, said = entry.main([command, *flags]), capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        entry._parser([]).parse_args([command, *flags])
    assert (status, said) == (stop.value.code, capsys.readouterr())
    assert "usage: glovebox" in said.out + said.err
