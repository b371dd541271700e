"""Runs `glovebox` without the modules, functions and signals that Python lacks on Windows."""

import enum
import os
import select
import signal
import socket
import sys
import time
from types import SimpleNamespace

MODULES = "fcntl grp posix pty pwd readline resource syslog termios tty"
ABSENT = {
    os: (
        "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_TMPFILE POSIX_FADV_DONTNEED WNOHANG chown "
        "fchmod fchown fdatasync fork fstatvfs getegid geteuid getgid getloadavg getpgid getuid "
        "killpg lockf mkfifo nice openpty pathconf pipe2 posix_fadvise posix_fallocate posix_spawn "
        "pread preadv pwrite pwritev readv register_at_fork sched_getaffinity sched_yield sendfile "
        "setsid statvfs sync sysconf uname wait writev"
    ),
    select: "POLLIN POLLOUT epoll poll",
    signal: "alarm pause pthread_kill pthread_sigmask setitimer siginterrupt sigwait",
    socket: "AF_UNIX MSG_DONTWAIT MSG_NOSIGNAL SO_REUSEPORT",
    time: "clock_gettime clock_gettime_ns tzset",
}
SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}


def lock(descriptor, mode, size):
    assert os.fstat(descriptor)
    print("locked with msvcrt", file=sys.stderr)


def no_programs(event, arguments):
    if event == "subprocess.Popen":
        raise SystemExit(f"it started {arguments[0]}")


def main():
    # These have a branch of their own for Windows, which they would not take here.
    import random  # noqa: F401
    import shutil  # noqa: F401
    import subprocess  # noqa: F401

    import numpy  # noqa: F401

    for module, names in ABSENT.items():
        for name in names.split():
            vars(module).pop(name, None)
    kept = {number.name: number for number in signal.Signals if number.name in SIGNALS}
    for name in signal.Signals.__members__.keys() - SIGNALS:
        delattr(signal, name)
    signal.Signals = enum.IntEnum("Signals", kept)
    sys.modules |= dict.fromkeys(MODULES.split())
    sys.modules["glovebox._native"] = None  # It does not build there.

    import glovebox
    from glovebox.cli.main import main
    from glovebox.owner import ledger
    from glovebox.sealed import temp_files

    assert glovebox.Secret
    sys.modules["msvcrt"] = SimpleNamespace(locking=lock, LK_LOCK=1)
    ledger.sys = temp_files.sys = SimpleNamespace(platform="win32")
    sys.addaudithook(no_programs)
    return main()


if __name__ == "__main__":
    sys.exit(main())
