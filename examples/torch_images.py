"""Trains a small convolutional network on sealed handwritten digits, with a PyTorch loop.

The 1,797 images of 8x8 pixels are the UCI optical digits data, which scikit-learn ships.
"""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import glovebox as gb


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


def main() -> float:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        # The owner. Each image is [channels, height, width], as PyTorch expects.
        digits, key, sealed = load_digits(), Path(folder, "key"), Path(folder, "digits.sealed")
        pixels = digits.images[:, None].astype("float32") / 16
        gb.owner.keygen(key)
        gb.owner.seal({"image": pixels, "digit": digits.target}, key, sealed)

        # The analyst.
        train, test = box.load(sealed, key=key).split(0.8, seed=0)
        model = cnn().to(gb.torch.device(box))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
        loader = gb.torch.DataLoader([train["image"], train["digit"]], batch_size=64, shuffle=True)
        for epoch in range(1, 6):
            for images, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
            print(f"Epoch {epoch}: loss {loss.item():.3f}")  # The grant must allow this.

        model.eval()
        correct = 0
        with torch.no_grad():
            for images, labels in gb.torch.DataLoader(
                [test["image"], test["digit"]], batch_size=64
            ):
                correct = correct + (model(images).argmax(1) == labels).sum()
        accuracy = int(correct) / len(test)
    print(f"Held-out accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
