"""Fine-tunes MiniLM on sealed text under the default grant, and in plain PyTorch, and scores both.

The file is a CSV as AG News has them: no header, and in each row a class and then some text.
Both runs start from the same weights and see the same batches. Their dropout masks differ.
"""

import argparse
import copy
import csv
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from grants import grant
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import glovebox as gb

MODEL, BATCH, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 16, 64
Batches = Sequence[dict[str, torch.Tensor]]


def read(path: Path, count: int) -> tuple[list[str], np.ndarray]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = random.Random(0).sample(list(csv.reader(file)), count)
    _, labels = np.unique([row[0] for row in rows], return_inverse=True)
    return [" ".join(row[1:]) for row in rows], labels


def fine_tune(model: torch.nn.Module, train: Batches, test: Batches) -> torch.Tensor:
    """One epoch, and then the predicted class of each test row."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(train))
    model.train()
    for batch in train:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval()
    with torch.no_grad():
        return torch.cat([model(**batch).logits.argmax(1) for batch in test])


def plain(model: torch.nn.Module, texts: list[str], labels: np.ndarray, cut: int) -> np.ndarray:
    options = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, **options, return_tensors="pt")
    columns = {**tokens, "labels": torch.from_numpy(labels)}
    rows = [{name: x[row] for name, x in columns.items()} for row in range(len(texts))]
    loaders = [torch.utils.data.DataLoader(part, BATCH) for part in (rows[:cut], rows[cut:])]
    return fine_tune(model, *loaders).numpy()


def sealed(model: torch.nn.Module, texts: list[str], labels: np.ndarray, cut: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder, gb.Enclave() as box:
        key, path, result = (Path(folder, name) for name in ("key", "texts.sealed", "result"))
        gb.owner.keygen(key)
        source = {"text": texts, "label": labels}
        gb.owner.seal(source, key, path, text=["text"], tokenizer=MODEL, max_tokens=TOKENS)
        table = box.load(path, grant=grant(box, path, key))
        columns = {**table.tokens("text"), "labels": table["label"]}
        loaders = [
            gb.torch.DataLoader({name: x[rows] for name, x in columns.items()}, batch_size=BATCH)
            for rows in (slice(cut), slice(cut, None))
        ]
        predicted = fine_tune(model.to(gb.torch.device(box)), *loaders)
        box.export({"predicted": gb.torch.secret(predicted)}, result)
        return gb.owner.open(result, key)["predicted"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--train", type=int, default=1600, help="rows to train on")
    parser.add_argument("--test", type=int, default=4000, help="other rows to score")
    options = parser.parse_args()
    texts, labels = read(options.file, options.train + options.test)
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(set(labels)))
    predictions = []
    for side in (sealed, plain):
        predictions.append(side(copy.deepcopy(model), texts, labels, options.train))
        print(f"{side.__name__}: {np.mean(predictions[-1] == labels[options.train :]):.2%}")
    print(f"The same class for {np.mean(predictions[0] == predictions[1]):.2%} of the test rows")


if __name__ == "__main__":
    main()
