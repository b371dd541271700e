"""An LSTM's training step beside eager PyTorch's, and the time of its first `fit`."""

import argparse
import functools
import time
from collections.abc import Callable

import keras
import numpy as np
import torch
from keras import layers
from timing import in_turn, machine
from train_step import sealed_tables

import glovebox as gb

# The LSTM of models.py, at any length.
WORDS, WIDTH, UNITS, BATCH = 2000, 64, 128, 32
# The time steps of a sequence, and the training steps of one timed `fit`.
CASES = {64: 40, 500: 8}
STEP_TARGET, FIRST_CALL_TARGET = 0.7, 10


def ours(box: gb.Enclave, length: int) -> gb.keras.SecretModel:
    model = keras.Sequential(
        [
            keras.Input((length,), dtype="int32"),
            layers.Embedding(WORDS, WIDTH),
            layers.LSTM(UNITS),
            layers.Dense(1, "sigmoid"),
        ]
    )
    model.compile("Adam", "binary_crossentropy")
    return gb.keras.SecretModel(model, box)


def pytorch(words: np.ndarray, labels: np.ndarray) -> Callable[[], None]:
    """One epoch. Batches are sliced, with no DataLoader."""
    x, y = torch.from_numpy(words).long(), torch.from_numpy(labels).float()
    embed, head = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(UNITS, 1)
    lstm, loss = torch.nn.LSTM(WIDTH, UNITS, batch_first=True), torch.nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(torch.nn.ModuleList([embed, lstm, head]).parameters())

    def epoch() -> None:
        for batch in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            _, (last, _) = lstm(embed(x[batch]))
            loss(head(last[0])[:, 0], y[batch]).backward()
            optimizer.step()

    return epoch


def measure(box: gb.Enclave, length: int, rounds: int) -> dict[str, float]:
    """Each side's milliseconds for one step, and the seconds of our first call."""
    random, rows = np.random.default_rng(0), BATCH * CASES[length]
    words, labels = random.integers(WORDS, size=(rows, length), dtype="i4"), random.random(rows)
    tables = sealed_tables(box, {"x": words, "label": labels.round()})
    secret, opened = ([table["x"], table["label"]] for table in tables)

    # Three steps are compiled: for a full batch, for a short one and for validation.
    train, held_out = ([x[:count] for x in secret] for count in (2 * BATCH + 5, BATCH))
    start = time.perf_counter()
    ours(box, length).fit(*train, batch_size=BATCH, validation_data=held_out, verbose=0)
    first = time.perf_counter() - start

    sides = {
        name: functools.partial(ours(box, length).fit, *data, batch_size=BATCH, verbose=0)
        for name, data in {"ours": secret, "open": opened}.items()
    }
    times = in_turn({**sides, "torch": pytorch(words, labels.round())}, rounds)
    return {"first": first} | {name: 1000 * each / CASES[length] for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--length", type=int, choices=list(CASES), help="by default, both")
    options = parser.parse_args()
    # As the enclave does. Gradients fade along a sequence, and denormals would slow PyTorch.
    torch.set_flush_denormal(True)
    print(f"{machine()}; PyTorch {torch.__version__}\n")
    print(
        "| Time steps | Glovebox, ms | Open grant, ms | PyTorch, ms | Over PyTorch "
        "| Open over PyTorch | First fit, s |\n" + "|---" * 7 + "|"
    )
    with gb.Enclave() as box:
        for length in [options.length] if options.length else CASES:
            found = measure(box, length, options.rounds)
            cells = [f"{found[side]:.1f}" for side in ("ours", "open", "torch")]
            cells += [f"{found[side] / found['torch']:.2f}" for side in ("ours", "open")]
            print(f"| {length} | {' | '.join(cells)} | {found['first']:.1f} |", flush=True)
    print(f"\nTargets: {STEP_TARGET} of PyTorch's step, and {FIRST_CALL_TARGET} s for a first fit.")


if __name__ == "__main__":
    main()
