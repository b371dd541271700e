"""`glovebox worker`, which misbehaves as the file `mode` in its folder says."""

import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np

from glovebox.cli.main import main
from glovebox.enclave import server
from glovebox.wire.handshake import WorkerWelcome
from glovebox.worker.server import Worker
from glovebox.worker.session import WorkerSession

folder, honest, random, previous = (
    Path(sys.argv[1]),
    WorkerSession.answer,
    np.random.default_rng(0),
    {},
)


def answer(session, request):
    mode, reply = (folder / "mode").read_text(), honest(session, request)
    if "product" not in reply:
        return reply
    product = reply["product"]
    old, previous[product.shape] = previous.get(product.shape), product.copy()
    place = tuple(random.integers(product.shape))
    match mode:
        case "record":
            with (folder / "requests").open("ab") as file:
                pickle.dump(request, file)
        case "top bit":
            product[place] ^= np.int32(-(2**31))
        case "low bit":
            product[place] ^= 1
        case "replay":
            reply["product"] = old
        case "wrong shape":
            reply["product"] = product[1:]
        case "wrong dtype":
            reply["product"] = product.view(np.float32)
        case "too large":
            reply["product"] = np.tile(product, 2)
        case "no list":
            reply["held"] = 7
        case "refuse":
            return {"error": "PolicyError", "text": "words of the worker's own"}
        case "full":
            return {"error": "EnclaveError", "text": "words of the worker's own", "full": True}
        case "hang up":
            raise OSError
        case "stall":
            while (folder / "mode").read_text() == "stall":
                time.sleep(0.01)
        case "die":
            os._exit(1)
    return reply


Worker.welcome = lambda worker: WorkerWelcome((folder / "mode").read_text() != "no worker")
WorkerSession.answer, server._HEARTBEAT_SECONDS = answer, 0.05
main(["worker", *sys.argv[2:]])
