"""A ResNet-18's training step beside eager PyTorch's: its time, memory and gradient's accuracy."""

import argparse
import copy
import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import peak_memory
import torch
from grants import grant
from timing import in_turn, machine
from torch import nn

import glovebox as gb

# Each case's batch size, pixels a side, and classes.
CASES = {"large": (8, 224, 1000), "small": (64, 32, 10)}
BATCHES = 4
TIME_TARGET, MEMORY_TARGET = 1.2, 1.5


def normalized(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normalized(inputs, outputs, 3, stride)
        self.second = normalized(outputs, outputs, 3, 1)
        self.shortcut = normalized(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.activation = nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.second(self.activation(self.first(x)))
        y += self.shortcut(x)
        return self.activation(y)


def resnet18(classes: int) -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        normalized(3, 64, 7, 2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        *itertools.starmap(Block, itertools.pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, classes),
    )


def random_rows(rows: int, side: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(rows, 3, side, side), torch.randint(classes, (rows,))


def stepper(model: nn.Module, loader: object) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    batches: Iterator = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        images, labels = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def pytorch(case: str, layout: torch.memory_format = torch.contiguous_format) -> Callable[[], None]:
    """Batches are ready, with no DataLoader."""
    batches = [random_rows(*CASES[case]) for _ in range(BATCHES)]
    batches = [(images.to(memory_format=layout), labels) for images, labels in batches]
    return stepper(resnet18(CASES[case][2]).to(memory_format=layout), batches)


def pytorch_epochs(case: str) -> None:
    step = pytorch(case)
    for _ in range(2 * BATCHES):
        step()


def ours(box: gb.Enclave, case: str) -> Callable[[], None]:
    batch, side, classes = CASES[case]
    images, labels = random_rows(batch * BATCHES, side, classes)
    with tempfile.TemporaryDirectory() as folder:
        key, sealed = Path(folder, "owner.key"), Path(folder, "images.sealed")
        gb.owner.keygen(key)
        gb.owner.seal({"image": images.numpy(), "label": labels.numpy()}, key, sealed)
        table = box.load(sealed, grant=grant(box, sealed, key))
    model = resnet18(classes).to(gb.torch.device(box))
    loader = gb.torch.DataLoader([table["image"], table["label"]], batch_size=batch, shuffle=True)
    return stepper(model, loader)


def compare(case: str, rounds: int) -> None:
    with gb.Enclave() as box:
        sides = {"ours": ours(box, case), "pytorch": pytorch(case)}
        sides["channels last"] = pytorch(case, torch.channels_last)
        for step in sides.values():
            step()  # The first step makes the momentum, so the second is another program.
        times = in_turn(sides, rounds)
        memory = peak_memory.of_enclave(box)
    imported, peak = peak_memory.of_new_process(functools.partial(pytorch_epochs, case))
    batch, side, _ = CASES[case]
    print(
        f"{batch} x 3 x {side} x {side}: {1000 * times['ours']:.0f} ms a step, and PyTorch "
        f"{1000 * times['pytorch']:.0f}: {times['ours'] / times['pytorch']:.2f} times as long "
        f"(target {TIME_TARGET}). Peak {memory:.0f} MB, and PyTorch {peak:.0f}, of which imports "
        f"{imported:.0f}: {memory / peak:.2f} times as much (target {MEMORY_TARGET}). "
        f"With channels last, PyTorch takes {1000 * times['channels last']:.0f} ms"
    )


def gradient(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    loss = nn.functional.cross_entropy(model(images), labels)
    parts = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([part.flatten() for part in parts]).cpu().double()


def smoothed(model: nn.Module) -> nn.Module:
    """Without the layers whose gradient jumps where rounding changes a sign or a winner."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.ReLU | nn.MaxPool2d):
                smooth = nn.SiLU() if isinstance(layer, nn.ReLU) else nn.AvgPool2d(3, 2, 1)
                setattr(parent, name, smooth)
    return model


def accuracy(device: torch.device, smooth: bool, seeds: int) -> None:
    """How far each side's float32 gradient is from PyTorch's in float64, in train mode."""
    errors: dict[object, list[float]] = {device: [], "cpu": []}
    for seed in range(seeds):
        torch.manual_seed(seed)
        model = smoothed(resnet18(10)) if smooth else resnet18(10)
        images, labels = random_rows(8, 96, 10)
        exact = gradient(copy.deepcopy(model).double(), images.double(), labels)
        for place, found in errors.items():
            own = gradient(copy.deepcopy(model).to(place), images.to(place), labels.to(place))
            found.append(float((own - exact).norm() / exact.norm()))
    for place, found in errors.items():
        print(
            f"{'Smooth' if smooth else 'Stock'}, on {place}: median error "
            f"{statistics.median(found):.1e}, from {min(found):.1e} to {max(found):.1e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*CASES, "accuracy"], action="append")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    print(machine())
    for part in options.only or [*CASES, "accuracy"]:
        if part in CASES:
            compare(part, options.rounds)
            continue
        with gb.Enclave() as box:
            for smooth in (False, True):
                accuracy(gb.torch.device(box), smooth, options.rounds)


if __name__ == "__main__":
    main()
