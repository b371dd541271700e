"""Runs a command in a network namespace that has only loopback, where the system allows one.

python tests/isolated.py pytest tests/pool/on_ray
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

# Set for the command: "yes" in a namespace, and "no" where the system gives none.
VARIABLE = "GLOVEBOX_ISOLATED"
_SET_FLAGS, _UP = 0x8914, 1


def isolated(command):
    return [sys.executable, __file__, *map(str, command)]


def attempts_to_get_out():
    """How often any process in this namespace has asked for a route that does not exist."""
    with open("/proc/net/snmp") as counters:
        names, values = (line.split() for line in counters if line.startswith("Ip:"))
    with open("/proc/net/snmp6") if os.path.exists("/proc/net/snmp6") else open(os.devnull) as six:
        later = dict(line.split() for line in six)
    return int(values[names.index("OutNoRoutes")]) + int(later.get("Ip6OutNoRoutes", 0))


def _unshare():
    """An unprivileged user needs a user namespace too."""
    if not shutil.which("unshare"):
        return None
    for command in ["unshare", "--net"], ["unshare", "--net", "--map-root-user"]:
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    return None


def _bring_loopback_up():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


if __name__ == "__main__":
    command = sys.argv[1:]
    if command[0] == "--inside":
        _bring_loopback_up()
        os.environ[VARIABLE], command = "yes", command[1:]
    elif unshare := _unshare():
        command = [*unshare, *isolated(["--inside", *command])]
    else:
        os.environ[VARIABLE] = "no"
    os.execvp(command[0], command)
