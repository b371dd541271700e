"""The embedded enclave: a child that reads its token from its parent and dies with it."""

import os
import select
import sys
import threading

from glovebox.enclave.server import Server


def _exit_with_parent(parent: int) -> None:
    # The pipe closes when the parent dies, unless a fork of it lives on. Then we get a new parent.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    os._exit(0)


if __name__ == "__main__":
    parent, token, listen, memory = sys.stdin.readline().split()
    threading.Thread(target=_exit_with_parent, args=(int(parent),), daemon=True).start()
    Server(listen, token, int(memory)).serve()
