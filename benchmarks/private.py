"""The run of examples/adult_private.py, beside ours without privacy, Opacus and plain PyTorch."""

import argparse
import functools
import runpy
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from grants import grant
from timing import in_turn, machine

import glovebox as gb

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "adult_private.py"))
BATCH, EPOCHS, PRIVACY = 512, 10, EXAMPLE["PRIVACY"]
# Enough for every run and for reading the models back. The kernels are the default grant's.
POLICY = {"epsilon": 1e4, "delta": 0.1, "reveal_bytes": 2**40, "void_guarantee": True}
Model = Callable[[np.ndarray], object]


def ours(net: gb.keras.SecretModel, data: list[gb.Secret], privacy: gb.Privacy | None) -> Model:
    net.fit(*data, batch_size=BATCH, epochs=EPOCHS, verbose=0, privacy=privacy)
    return lambda x: net.to_keras()(x) > 0.5


@functools.cache
def opacus_noise(rows: int) -> float:
    from opacus.accountants.utils import get_noise_multiplier

    terms = {"target_epsilon": PRIVACY.epsilon, "target_delta": PRIVACY.delta, "epochs": EPOCHS}
    return get_noise_multiplier(**terms, sample_rate=1 / -(-rows // BATCH), accountant="rdp")


def pytorch(x: np.ndarray, y: np.ndarray, mode: str | None) -> Model:
    """`mode` is Opacus's way to per-row norms, or None. Batches are sliced, with no DataLoader."""
    import opacus
    import torch

    x, y, rows = torch.from_numpy(x), torch.from_numpy(y).long(), len(x)
    layers = torch.nn.Linear(x.shape[1], 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
    model, loss = torch.nn.Sequential(*layers), torch.nn.CrossEntropyLoss()
    optimizer, steps = torch.optim.Adam(model.parameters(), 0.01), -(-rows // BATCH)
    if mode:
        model, optimizer, *rest = opacus.PrivacyEngine(accountant="rdp").make_private(
            module=model,
            optimizer=optimizer,
            criterion=loss,
            data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH),
            noise_multiplier=opacus_noise(rows),
            max_grad_norm=PRIVACY.clip_norm,
            grad_sample_mode=mode,
        )
        loss = rest[0] if mode == "ghost" else loss
    for _ in range(EPOCHS):
        sampled = ((torch.rand(rows) < 1 / steps).nonzero()[:, 0] for _ in range(steps))
        for batch in sampled if mode else torch.randperm(rows).split(BATCH):
            optimizer.zero_grad()
            loss(model(x[batch]), y[batch]).backward()
            optimizer.step()
    return lambda x: model(torch.from_numpy(x)).argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="adult.data")
    parser.add_argument("test", help="adult.test")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        key, *paths = (Path(folder, name) for name in ("key", "train", "test"))
        gb.owner.keygen(key)
        gb.owner.seal(options.train, key, paths[0])
        gb.owner.seal(options.test, key, paths[1], like=paths[0])
        train, test = (
            [table.features(EXAMPLE["FEATURES"], EXAMPLE["RANGES"]), table[EXAMPLE["LABEL"]]]
            for table in (box.load(path, grant=grant(box, path, key, **POLICY)) for path in paths)
        )
        plain, (x, y) = box.decrypt([train, test])

        def sides() -> dict[str, Callable[[], Model]]:
            nets = [gb.keras.SecretModel(EXAMPLE["classifier"](), box) for _ in range(2)]
            return {
                "Glovebox, private": functools.partial(ours, nets[0], train, PRIVACY),
                "Glovebox": functools.partial(ours, nets[1], train, None),
                "Opacus": functools.partial(pytorch, *plain, "hooks"),
                "Opacus, ghost clipping": functools.partial(pytorch, *plain, "ghost"),
                "PyTorch": functools.partial(pytorch, *plain, None),
            }

        times = in_turn(sides(), options.rounds)
        anew = {name: lambda name=name: sides()[name]() for name in list(times)[:2]}
        fresh = in_turn(anew, options.rounds)
        scores = [
            [100 * np.mean(np.ravel(run()(x)) == y) for run in sides().values()]
            for _ in range(options.rounds)
        ]
    print(f"{machine()}\n\n| Run | Seconds | With tracing | Accuracy, % | Its range |")
    print("|---|---|---|---|---|")
    for (name, time), own in zip(times.items(), zip(*scores, strict=True), strict=True):
        traced = f"{fresh[name]:.2f}" if name in fresh else ""
        accuracy = f"{statistics.mean(own):.1f} | {min(own):.1f} to {max(own):.1f}"
        print(f"| {name} | {time:.3f} | {traced} | {accuracy} |")


if __name__ == "__main__":
    main()
