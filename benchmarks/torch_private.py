"""`gb.torch.fit_private` on Adult at epsilon 1, beside Opacus with the same model and settings."""

import argparse
import functools
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import opacus
import torch
from grants import grant
from opacus.accountants.utils import get_noise_multiplier
from timing import in_turn, machine
from torch import nn

import glovebox as gb

# As in examples/adult_private.py, which needs Keras.
RANGES = {
    "column_1": (15, 70),
    "column_3": (0, 1_000_000),
    "column_5": (1, 16),
    "column_11": (0, 10_000),
    "column_12": (0, 3_000),
    "column_13": (10, 70),
}
FEATURES, LABEL = [f"column_{number}" for number in range(1, 15)], "column_15"
BATCH, EPOCHS, PRIVACY = 512, 10, gb.Privacy(epsilon=1.0, delta=1e-5, clip_norm=1.0)
TARGET = {"target_epsilon": PRIVACY.epsilon, "target_delta": PRIVACY.delta, "epochs": EPOCHS}


def classifier(width: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 2))
    return model, torch.optim.Adam(model.parameters(), 0.01)


def ours(box: gb.Enclave, table: Any) -> nn.Module:
    data = [table.features(FEATURES, RANGES), table[LABEL]]
    model, optimizer = classifier(data[0].shape[1])
    model.to(gb.torch.device(box))
    options = {"batch_size": BATCH, "epochs": EPOCHS, "privacy": PRIVACY}
    gb.torch.fit_private(model, nn.CrossEntropyLoss(), optimizer, data, **options)
    return model.cpu()


@functools.cache
def noise_multiplier(steps: int) -> float:
    return get_noise_multiplier(**TARGET, sample_rate=1 / steps, accountant="prv")


def sliced(x: torch.Tensor, y: torch.Tensor, steps: int) -> Iterator[Any]:
    for _ in range(steps):
        rows = (torch.rand(len(x)) < 1 / steps).nonzero()[:, 0]
        yield x[rows], y[rows]


def theirs(x: torch.Tensor, y: torch.Tensor, mode: str, bare: bool = False) -> nn.Module:
    """A `bare` run is given its noise, and slices its batches in place of using Opacus's loader."""
    (model, optimizer), loss_fn = classifier(x.shape[1]), nn.CrossEntropyLoss()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH)
    engine, steps = opacus.PrivacyEngine(), len(loader)
    make_private = functools.partial(engine.make_private_with_epsilon, **TARGET)
    if bare:
        make_private = functools.partial(
            engine.make_private, noise_multiplier=noise_multiplier(steps)
        )
    wrapped, optimizer, *criterion, loader = make_private(
        module=model,
        optimizer=optimizer,
        criterion=loss_fn,
        data_loader=loader,
        max_grad_norm=PRIVACY.clip_norm,
        grad_sample_mode=mode,
    )
    loss_fn = criterion[0] if mode == "ghost" else loss_fn
    for _ in range(EPOCHS):
        for rows, labels in sliced(x, y, steps) if bare else loader:
            optimizer.zero_grad()
            loss_fn(wrapped(rows), labels).backward()
            optimizer.step()
    return model


def plain(box: gb.Enclave, sealed: Path, key: Path) -> tuple[torch.Tensor, torch.Tensor]:
    table = box.load(sealed, key=key)
    x, y = box.decrypt([table.features(FEATURES, RANGES), table[LABEL]])
    return torch.tensor(x), torch.tensor(y).long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="adult.data")
    parser.add_argument("test", help="adult.test")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        key, *paths = (Path(folder, name) for name in ("key", "train", "test"))
        gb.owner.keygen(key)
        gb.owner.seal(options.train, key, paths[0])
        gb.owner.seal(options.test, key, paths[1], like=paths[0])
        train, (x, y) = (plain(box, path, key) for path in paths)
        runs = options.rounds + 1
        budget = {"epsilon": runs * PRIVACY.epsilon, "delta": runs * PRIVACY.delta}
        table = box.load(paths[0], grant=grant(box, paths[0], key, **budget))
        sides: dict[str, Callable[[], nn.Module]] = {
            "Glovebox": functools.partial(ours, box, table),
            "Opacus, hooks": functools.partial(theirs, *train, "hooks"),
            "Opacus, ghost clipping": functools.partial(theirs, *train, "ghost"),
            "Opacus, ghost clipping, bare": functools.partial(theirs, *train, "ghost", bare=True),
        }
        models: dict[str, list[nn.Module]] = {name: [] for name in sides}
        kept = {name: lambda name=name: models[name].append(sides[name]()) for name in sides}
        times = in_turn(kept, options.rounds)
    print(f"{machine()}\n\n| Run | Seconds | Glovebox's share | Accuracy, % | Its range |")
    print("|---|---|---|---|---|")
    for name, time in times.items():
        with torch.no_grad():
            scores = [100 * float((net(x).argmax(1) == y).float().mean()) for net in models[name]]
        accuracy = f"{statistics.mean(scores):.2f} | {min(scores):.1f} to {max(scores):.1f}"
        print(f"| {name} | {time:.2f} | {times['Glovebox'] / time:.2f} | {accuracy} |")


if __name__ == "__main__":
    main()
