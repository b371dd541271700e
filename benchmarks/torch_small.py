"""Steps of small PyTorch models on a sealed table, captured and not, beside eager PyTorch's."""

import argparse
import copy
import itertools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from grants import grant
from timing import in_turn, machine
from torch import nn

import glovebox as gb

TARGET = 0.3
# The table ends in a short batch. The uncaptured step is slow, so it gets fewer.
BATCH, STEPS, UNCAPTURED_STEPS = 64, 500, 30
ROWS = BATCH * STEPS - BATCH // 2
WIDTHS = {"small": (30, 64, 32, 2), "wider": (30, 128, 128, 2)}
OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.01),
    "Adam": lambda weights: torch.optim.Adam(weights, 0.001),
}


def mlp(widths: tuple[int, ...]) -> nn.Module:
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def epoch_of(
    model: nn.Module, optimizer_name: str, batches: Iterable, captured: bool = False
) -> Callable[[], None]:
    optimizer, loss_fn = OPTIMIZERS[optimizer_name](model.parameters()), nn.CrossEntropyLoss()

    def step(xb: torch.Tensor, yb: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_fn(model(xb), yb)
        loss.backward()
        optimizer.step()
        return loss

    run = gb.torch.capture(step) if captured else step

    def epoch() -> None:
        for xb, yb in batches:
            loss = run(xb, yb)
        if not loss.is_cpu:
            gb.torch.secret(loss)  # Waits for every step that is queued.

    return epoch


def on_one_thread(epoch: Callable[[], None]) -> Callable[[], None]:
    def run() -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        epoch()
        torch.set_num_threads(threads)

    return run


def measure(box: gb.Enclave, size: str, optimizer: str, rounds: int) -> dict[str, float]:
    """Each side's microseconds for one step."""
    random, model = np.random.default_rng(0), mlp(WIDTHS[size])
    x, y = random.normal(size=(ROWS, WIDTHS[size][0])).astype("f4"), random.integers(2, size=ROWS)
    with tempfile.TemporaryDirectory() as folder:
        key, sealed = Path(folder, "owner.key"), Path(folder, "table.sealed")
        gb.owner.keygen(key)
        gb.owner.seal({"x": x, "y": y}, key, sealed)
        table = box.load(sealed, grant=grant(box, sealed, key))
    plain, secret = [torch.tensor(x), torch.tensor(y)], [table["x"], table["y"]]
    ready = list(zip(*(column.split(BATCH) for column in plain), strict=True))
    theirs = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*plain), BATCH, True)
    ours = gb.torch.DataLoader(secret, BATCH, shuffle=True)
    few = gb.torch.DataLoader([c[: BATCH * UNCAPTURED_STEPS] for c in secret], BATCH, shuffle=True)
    device = gb.torch.device(box)
    sides = {
        "captured": epoch_of(copy.deepcopy(model).to(device), optimizer, ours, captured=True),
        "uncaptured": epoch_of(copy.deepcopy(model).to(device), optimizer, few),
        "ready": epoch_of(copy.deepcopy(model), optimizer, ready),
        "one thread": on_one_thread(epoch_of(copy.deepcopy(model), optimizer, ready)),
        "loader": epoch_of(copy.deepcopy(model), optimizer, theirs),
    }
    times = in_turn(sides, rounds, pause=0.05)
    steps = {"uncaptured": UNCAPTURED_STEPS}
    return {name: 1e6 * time / steps.get(name, STEPS) for name, time in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=WIDTHS, action="append")
    options = parser.parse_args()
    print(f"{machine()}. The target is {TARGET} of eager PyTorch's step on ready tensors.\n")
    print(
        "| One step | Captured, µs | Uncaptured, µs | PyTorch on ready tensors, µs "
        "| PyTorch with its DataLoader, µs | Captured over ready | Captured over DataLoader |"
    )
    print("|---" * 7 + "|")
    with gb.Enclave() as box:
        for size, optimizer in itertools.product(options.only or WIDTHS, OPTIMIZERS):
            found = measure(box, size, optimizer, options.rounds)
            ours, ready = found["captured"], min(found["ready"], found["one thread"])
            cells = [f"{x:.0f}" for x in (ours, found["uncaptured"], ready, found["loader"])]
            cells += [f"{ours / ready:.2f}", f"{ours / found['loader']:.2f}"]
            print(f"| {'-'.join(map(str, WIDTHS[size]))}, {optimizer} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
