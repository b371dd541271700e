"""Trains a PyTorch model on a sealed table, in an ordinary loop, under the default grant.

The analyst never sees a row, a loss or a weight. The owner opens the scores and the accuracy.
The table is made up here, so this needs only the `torch` extra.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from local_enclave import serve
from torch import nn

import glovebox as gb

FEATURES, EPOCHS = ["age", "income", "debt", "job"], 10


def loans(rows: int = 5000) -> dict[str, np.ndarray]:
    """Whether a loan is repaid depends on the debt beside the income, and on age and job."""
    random = np.random.default_rng(0)
    age, job = random.integers(18, 80, rows), random.choice(["clerk", "farmer", "nurse"], rows)
    income, debt = random.uniform(20, 100, rows), random.uniform(0, 80, rows)
    risk = debt / income + ((age - 50) / 40) ** 2 + 0.3 * (job == "farmer")
    repaid = (risk + random.normal(0, 0.1, rows) < 1).astype(int)
    columns = {"age": age, "income": income, "debt": debt, "job": job, "repaid": repaid}
    return {"loan": np.arange(rows), **columns}


def analyse(box: gb.Enclave, table: Any, result: Path) -> None:
    train, test = table.split(0.8, seed=0)
    x, y = train.features(FEATURES), train["repaid"]
    model = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 2))
    model.to(gb.torch.device(box))
    loader = gb.torch.DataLoader([x, y], batch_size=64, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    @gb.torch.capture  # Only for speed: the loop works without it.
    def step(xb: torch.Tensor, yb: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(xb), yb)
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(EPOCHS):
        for xb, yb in loader:
            loss = step(xb, yb)
        scheduler.step()
    try:
        print(f"The last loss is {loss.item():.3f}.")
    except gb.PolicyError:
        print("The grant does not let the analyst read the loss.")

    model.eval()
    with torch.no_grad():
        batches = gb.torch.DataLoader(test.features(FEATURES), batch_size=512)
        scores = gb.torch.secret(torch.cat([model(xb).softmax(1)[:, 1] for xb in batches]))
    accuracy = gb.mean((scores > 0.5) == test["repaid"])
    box.export({"loan": test["loan"], "score": scores, "accuracy": accuracy}, result)


def main() -> float:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, serve() as (address, fingerprint):
        key, sealed, grant, result = (Path(folder, n) for n in ("key", "loans", "grant", "scores"))
        # The owner.
        gb.owner.keygen(key)
        gb.owner.seal(loans(), key, sealed)
        gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)

        # The analyst.
        with gb.Enclave.connect(address, trust_key=fingerprint) as box:
            analyse(box, box.load(sealed, grant=grant), result)

        # The owner again.
        opened = gb.owner.open(result, key)
    print(f"The owner opens {len(opened['score']):,} scores. Accuracy: {opened['accuracy']:.1%}")
    return float(opened["accuracy"])


if __name__ == "__main__":
    main()
