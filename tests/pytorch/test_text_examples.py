"""The text examples, with a tiny model in a folder in place of a pretrained one."""

import re

import torch_lora
import torch_text
import transformers as hf
from support import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

SIZES = {"vocab_size": 80, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(model, texts, folder):
    tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(special_tokens=["[PAD]", "[UNK]", "[CLS]"])
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(
        folder
    )
    model.save_pretrained(folder)
    return str(folder)


def test_the_encoder_learns_to_classify(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_text, "EPOCHS", 5)  # This model starts from nothing.
    monkeypatch.setattr(torch_text, "RATE", 0.004)
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = hf.BertConfig(**SIZES, **dropout, intermediate_size=32, initializer_range=0.1)
    folder = saved(hf.BertModel(config), torch_text.messages()["message"], tmp_path)
    assert torch_text.main(folder) > 0.8


def test_the_decoder_learns_and_writes(tmp_path):
    config = hf.GPT2Config(**SIZES, initializer_range=0.1, bos_token_id=2, eos_token_id=0)
    folder = saved(hf.GPT2LMHeadModel(config), torch_lora.notes(), tmp_path)
    first, last, text = torch_lora.main(folder)
    assert last < 0.8 * first
    assert text.startswith("[CLS] Inspection note : the")
    assert len(text.split()) == 5 + 8


def test_the_guides_code_runs(box, owner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = torch_lora.notes()[:10]
    encoder = hf.BertModel(hf.BertConfig(**SIZES, intermediate_size=32))
    decoder = hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, bos_token_id=2, eos_token_id=0))
    folders = [
        saved(model, texts, tmp_path / model.config.model_type) for model in (encoder, decoder)
    ]
    columns = {"review": texts, "stars": ["one", "five"] * 5}
    sealed = owner.seal(columns, text=["review"], tokenizer=folders[0], max_tokens=16)
    page = (ROOT / "docs" / "pytorch-text.md").read_text()
    page = page.replace("sentence-transformers/all-MiniLM-L6-v2", folders[0])
    page = page.replace("distilbert/distilgpt2", folders[1])
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code, {"box": box, "table": box.load(sealed, key=owner.key)})
    assert owner.open("predictions.sealed")["stars"].shape == (2,)
    assert owner.open("written.sealed")["ids"].shape == (1, 3 + 20)
