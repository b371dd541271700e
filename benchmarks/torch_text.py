"""Pretrained text models under the default grant, beside eager PyTorch on the same cores."""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import peak_memory
import peft
import torch
from grants import grant
from timing import in_turn, machine
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import glovebox as gb

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
ROWS, TOKENS = 256, 64
Batch = dict[str, torch.Tensor]


def encoder() -> torch.nn.Module:
    return AutoModelForSequenceClassification.from_pretrained(ENCODER)


def decoder() -> torch.nn.Module:
    lora = peft.LoraConfig("CAUSAL_LM", r=8, fan_in_fan_out=True)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(DECODER), lora)


def step(model: torch.nn.Module, batches: Iterator[Batch]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW([w for w in model.train().parameters() if w.requires_grad], 2e-5)

    def run() -> None:
        model(**next(batches)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def forward(model: torch.nn.Module, batches: Iterator[Batch]) -> Callable[[], None]:
    model.eval()

    @torch.no_grad()
    def run() -> None:
        logits = model(**next(batches)).logits
        if logits.device.type != "cpu":
            gb.torch.secret(logits)  # The enclave computes them now.

    return run


# The model, what is timed, and the batch size.
CASES = {
    "MiniLM-L6, AdamW step": (encoder, step, 16),
    "MiniLM-L6, forward pass": (encoder, forward, 16),
    "distilgpt2 with LoRA, AdamW step": (decoder, step, 4),
}


def columns(case: str) -> dict[str, np.ndarray]:
    """Random tokens, in texts of random lengths."""
    random = np.random.default_rng(0)
    mask = np.arange(TOKENS) < random.integers(8, TOKENS + 1, (ROWS, 1))
    ids = random.integers(1000, 30000, mask.shape) * mask
    is_decoder = CASES[case][0] is decoder
    labels = np.where(mask, ids, -100) if is_decoder else random.integers(0, 2, ROWS)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": labels}


def endless(loader: Iterable[Batch]) -> Iterator[Batch]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def eager(case: str) -> Callable[[], None]:
    build, work, size = CASES[case]
    parts = {name: torch.from_numpy(x).split(size) for name, x in columns(case).items()}
    batches = [dict(zip(parts, batch, strict=True)) for batch in zip(*parts.values(), strict=True)]
    return work(build(), endless(batches))


@contextmanager
def ours(case: str) -> Iterator[tuple[Callable[[], None], gb.Enclave]]:
    build, work, size = CASES[case]
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        key, sealed = Path(folder, "key"), Path(folder, "texts.sealed")
        gb.owner.keygen(key)
        gb.owner.seal(plain := columns(case), key, sealed)
        table = box.load(sealed, grant=grant(box, sealed, key))
        loader = gb.torch.DataLoader({name: table[name] for name in plain}, batch_size=size)
        yield work(build().to(gb.torch.device(box)), endless(loader)), box


def eager_steps(case: str) -> None:
    run = eager(case)
    for _ in range(3):
        run()


def compare(case: str, rounds: int, memory: bool) -> None:
    with ours(case) as (run, box):
        sides = {"ours": run, "eager": eager(case)}
        for side in sides.values():
            side()  # An optimizer's first step is another program.
        mine, theirs = in_turn(sides, rounds).values()
        cells = [case, f"{1e3 * mine:.0f}", f"{1e3 * theirs:.0f}", f"{mine / theirs:.2f}"]
        peak = peak_memory.of_enclave(box)
    if memory:
        idle, eager_peak = peak_memory.of_new_process(functools.partial(eager_steps, case))
        cells += [f"{peak:,.0f}", f"{eager_peak:,.0f} ({idle:,.0f})", f"{peak / eager_peak:.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the name of the cases to run")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--memory", action="store_true", help="measure peak memory too")
    options = parser.parse_args()
    print(machine())
    titles = ["Work", "Glovebox, ms", "PyTorch, ms", "Ratio"]
    titles += ["Enclave, MB", "PyTorch, MB (after imports)", "Ratio"] * options.memory
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for case in CASES:
        if options.only in case:
            compare(case, options.rounds, options.memory)


if __name__ == "__main__":
    main()
