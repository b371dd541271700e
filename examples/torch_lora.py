"""Fine-tunes a pretrained decoder on sealed text with LoRA, under the default grant.

The frozen weights go to the enclave once. Only the owner can read the losses, and what the tuned
model writes. The notes are made up. It needs transformers and peft, and downloads distilgpt2
unless you name another model.
"""

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from local_enclave import serve
from transformers import AutoModelForCausalLM, AutoTokenizer

import glovebox as gb

PARTS = ["pump", "valve", "belt", "fan", "filter", "motor"]
FAULTS = ["leaks", "rattles", "is worn", "runs hot"]
ACTIONS = ["Replace it today.", "Check it next week."]
PROMPT = "Inspection note: the"


def notes() -> list[str]:
    choices = itertools.product(PARTS, FAULTS, ACTIONS)
    return [f"{PROMPT} {part} {fault}. {action}" for part, fault, action in choices]


def continued(model: torch.nn.Module, ids: torch.Tensor, count: int) -> torch.Tensor:
    """Greedy decoding of a fixed number of tokens. Unlike `generate`, it looks at none of them."""
    with torch.no_grad():
        for _ in range(count):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    return ids


def analyse(box: gb.Enclave, table: Any, name: str, result: Path) -> None:
    device = gb.torch.device(box)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    transposed = model.config.model_type == "gpt2"  # How it stores its dense layers' weights.
    lora = peft.LoraConfig(
        "CAUSAL_LM", r=8, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=transposed
    )
    model = peft.get_peft_model(model, lora).to(device).train()
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 2e-3)
    losses = []
    for _ in range(2):
        for batch in gb.torch.DataLoader(table.tokens("note"), batch_size=4, shuffle=True):
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            loss = model(**batch, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

    prompt = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")["input_ids"]
    outputs = {"loss": torch.stack(losses), "ids": continued(model.eval(), prompt.to(device), 8)[0]}
    box.export({key: gb.torch.secret(tensor) for key, tensor in outputs.items()}, result)


def main(name: str = "distilbert/distilgpt2") -> tuple[float, float, str]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, serve() as (address, fingerprint):
        key, sealed, grant, result = (Path(folder, x) for x in ("key", "table", "grant", "result"))

        # The owner.
        gb.owner.keygen(key)
        gb.owner.seal({"note": notes()}, key, sealed, text=["note"], tokenizer=name, max_tokens=20)
        gb.owner.grant(sealed, key, grant, enclave=address, trust_key=fingerprint)

        # The analyst.
        with gb.Enclave.connect(address, trust_key=fingerprint) as box:
            analyse(box, box.load(sealed, grant=grant), name, result)

        # The owner again.
        opened = gb.owner.open(result, key)
    first, *_, last = opened["loss"]
    text = AutoTokenizer.from_pretrained(name).decode(opened["ids"])
    print(f"The loss went from {first:.2f} to {last:.2f}. The model writes: {text}")
    return first, last, text


if __name__ == "__main__":
    main(*sys.argv[1:2])
