"""Fine-tunes a pretrained encoder to classify sealed text, under the default grant.

The analyst sees no text, no weight and no accuracy: the results go back to the owner. The
messages are made up. It needs transformers, and downloads MiniLM unless you name another model.
"""

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from local_enclave import serve
from transformers import AutoModelForSequenceClassification

import glovebox as gb

EPOCHS, RATE = 2, 1e-4
OPENINGS = ["Hello,", "Good morning.", "Sorry to bother you, but", "Urgent:", "Dear team,"]
PROBLEMS = {
    "billing": ["I was charged twice", "the invoice is wrong", "my refund has not come"],
    "delivery": ["the parcel is late", "my order went next door", "the box arrived broken"],
    "login": ["I forgot my password", "my account is locked", "the sign-in code fails"],
}
ENDINGS = ["again.", "today.", "and I need help.", "so please call me."]


def messages() -> dict[str, list[str]]:
    rows = [
        (" ".join(parts), team)
        for team, problems in PROBLEMS.items()
        for parts in itertools.product(OPENINGS, problems, ENDINGS)
    ]
    return {"message": [text for text, _ in rows], "team": [team for _, team in rows]}


def analyse(box: gb.Enclave, table: Any, name: str, result: Path) -> None:
    train, test = [
        {**part.tokens("message"), "labels": part["team"]} for part in table.split(0.8, seed=0)
    ]
    classes = table.schema["team"].categories
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=classes)
    model.to(gb.torch.device(box)).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    for _ in range(EPOCHS):
        for batch in gb.torch.DataLoader(train, batch_size=16, shuffle=True):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        batches = gb.torch.DataLoader(test, batch_size=64)
        right = torch.cat([model(**b).logits.argmax(1) == b["labels"] for b in batches])
    box.export({"right": gb.torch.secret(right)}, result)


def main(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> float:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, serve() as (address, fingerprint):
        key, sealed, grant, result = (Path(folder, x) for x in ("key", "table", "grant", "result"))

        # The owner.
        gb.owner.keygen(key)
        gb.owner.seal(messages(), key, sealed, text=["message"], tokenizer=name, max_tokens=24)
        gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)

        # The analyst.
        with gb.Enclave.connect(address, trust_key=fingerprint) as box:
            analyse(box, box.load(sealed, grant=grant), name, result)

        # The owner again.
        accuracy = float(gb.owner.open(result, key)["right"].mean())
    print(f"Held-out accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
