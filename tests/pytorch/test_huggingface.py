"""Hugging Face's models, unchanged, beside eager PyTorch. They are tiny, and built from configs."""

import copy

import peft
import pytest
import torch
import transformers as hf
from support import record_requests
from torch_twins import OPTIMIZERS, moved, train, train_both

import glovebox as gb

WORDS, PAD = 40, 0
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 12,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}


def without_dropout(config):
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return config


def bert(**options):
    config = without_dropout(hf.BertConfig(**SIZES, intermediate_size=32, **options))
    return hf.BertForSequenceClassification(config)


def gpt2():
    return hf.GPT2LMHeadModel(without_dropout(hf.GPT2Config(**SIZES)))


def gpt2_with_lora():
    return peft.get_peft_model(gpt2(), peft.LoraConfig("CAUSAL_LM", r=2, fan_in_fan_out=True))


def texts(labels="classes"):
    """Four texts of different lengths, padded on the right."""
    mask = (torch.arange(8) < torch.tensor([[8], [3], [5], [2]])).long()
    ids = torch.randint(3, WORDS, mask.shape) * mask
    found = torch.tensor([0, 1, 1, 0]) if labels == "classes" else ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": found}


def loss_of(model, batch):
    return model(**batch).loss


def lent(batch, owner, remote, served):
    """The batch on a served enclave, under the default grant."""
    table = owner.lend({name: x.numpy() for name, x in batch.items()}, remote, served)
    return {name: gb.torch.tensor(table[name]).to(x.dtype) for name, x in batch.items()}


TUNED = pytest.mark.parametrize(("build", "labels"), [(bert, "classes"), (gpt2_with_lora, "words")])


@TUNED
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_five_steps_match_pytorch(device, build, labels, optimizer):
    train_both(device, build(), loss_of, texts(labels), optimizer)


@TUNED
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_five_steps_match_under_the_default_grant(owner, remote, served, build, labels, optimizer):
    model, batch, optimizer = build(), texts(labels), OPTIMIZERS[optimizer]
    ours = copy.deepcopy(model).to(gb.torch.device(remote))
    train(ours, loss_of, lent(batch, owner, remote, served), optimizer, 5)
    train(model, loss_of, batch, optimizer, 5)
    with pytest.raises(gb.PolicyError):
        ours.cpu()
    flat = torch.nn.utils.parameters_to_vector
    remote.export({"weights": gb.torch.secret(flat(ours.parameters()))}, path := owner.path())
    found = torch.tensor(owner.open(path)["weights"])
    torch.testing.assert_close(found, flat(model.parameters()), rtol=0, atol=1e-4)


def distilbert():
    config = without_dropout(hf.DistilBertConfig(**SIZES, hidden_dim=32))
    return hf.DistilBertForSequenceClassification(config), texts()


def roberta():
    config = without_dropout(hf.RobertaConfig(**SIZES, intermediate_size=32))
    return hf.RobertaForMaskedLM(config), texts("words")


def llama():
    config = hf.LlamaConfig(**SIZES, intermediate_size=32, num_key_value_heads=1)
    return hf.LlamaForCausalLM(config), texts("words")


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=WORDS, **sizes, dropout_rate=0.0, decoder_start_token_id=PAD)
    return hf.T5ForConditionalGeneration(config), texts("words")


def vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.ViTConfig(**sizes, intermediate_size=32, image_size=8, patch_size=4)
    batch = {"pixel_values": torch.randn(4, 3, 8, 8), "labels": texts()["labels"]}
    return hf.ViTForImageClassification(config), batch


def gpt2_classifier():
    """It finds each text's last token from the ids."""
    return hf.GPT2ForSequenceClassification(without_dropout(hf.GPT2Config(**SIZES))), texts()


def bert_with_eager_attention():
    return bert(attn_implementation="eager"), texts()


def gpt2_without_a_mask():
    ids = texts()["input_ids"]
    return gpt2(), {"input_ids": ids, "labels": ids}


def gpt2_padded_on_the_left():
    """The first queries of a short text may attend to nothing."""
    return gpt2(), {name: x.flip(1) for name, x in texts("words").items()}


@pytest.mark.parametrize(
    "case",
    [
        *(distilbert, roberta, llama, t5, vit, gpt2_classifier, bert_with_eager_attention),
        *(gpt2_without_a_mask, gpt2_padded_on_the_left),
    ],
)
def test_a_model_reads_no_value_and_has_pytorchs_gradients(owner, remote, served, case):
    model, batch = case()
    ours = copy.deepcopy(model).to(gb.torch.device(remote))
    found = []
    for own, inputs in (ours, lent(batch, owner, remote, served)), (model, batch):
        (loss := loss_of(own, inputs)).backward()
        gradients = [weight.grad.flatten() for weight in own.parameters()]
        found.append(torch.cat([loss.detach()[None], *gradients]))
    remote.export({"found": gb.torch.secret(found[0])}, path := owner.path())
    opened = torch.tensor(owner.open(path)["found"])
    torch.testing.assert_close(opened, found[1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_repeats_the_dropout(device, reentrant):
    model = hf.BertForSequenceClassification(hf.BertConfig(**SIZES, intermediate_size=32))
    models = [copy.deepcopy(model).to(device) for _ in range(3)]
    models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch, found = moved(texts(), device), []
    for own, seed in zip(models, [1, 1, 2], strict=True):
        torch.manual_seed(seed)
        loss_of(own, batch).backward()
        found.append(own.bert.embeddings.word_embeddings.weight.grad.cpu())
    torch.testing.assert_close(found[0], found[1])
    assert not torch.allclose(found[1], found[2], atol=1e-3)


def test_frozen_weights_are_sent_once(box, device, monkeypatch):
    def float_bytes():
        arrays = [x for request in requests for x in request.get("inputs", ())]
        requests.clear()
        return sum(x.nbytes for x in arrays if getattr(x, "dtype", None) == "float32")

    model, batch = gpt2_with_lora(), moved(texts("words"), device)
    weights = sum(weight.nbytes for weight in model.parameters())
    requests = record_requests(box, monkeypatch)
    model.to(device)
    assert float_bytes() == weights
    train(model, loss_of, batch, OPTIMIZERS["adamw"], 3)
    assert float_bytes() < 1000 < weights


def test_positions_past_the_models_last_give_nan(device):
    """PyTorch raises an IndexError."""
    logits = gpt2().to(device)(torch.ones(1, 13, dtype=torch.long, device=device)).logits
    assert logits[0, -1].isnan().all()


def test_generate_gives_pytorchs_tokens(device):
    model, prompt = gpt2().eval(), torch.tensor([[5, 6, 7]])
    expected = model.generate(prompt, max_new_tokens=3)
    found = model.to(device).generate(prompt.to(device), max_new_tokens=3)
    assert found.tolist() == expected.tolist()


def test_generate_says_what_to_do_under_the_default_grant(owner, remote, served):
    batch = lent(texts(), owner, remote, served)
    with pytest.raises(gb.PolicyError, match="fixed number of tokens"):
        gpt2().to(gb.torch.device(remote)).generate(batch["input_ids"], max_new_tokens=2)


def test_save_pretrained_writes_the_weights_and_leaves_the_model(device, tmp_path):
    model = gpt2()
    ours = copy.deepcopy(model).to(device)
    ours.save_pretrained(tmp_path)
    assert ours.device == device
    loaded = hf.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_a_model_that_was_loaded_from_files_trains(device, tmp_path):
    """Unlike one from a config, it has transformers' kernels switched on."""
    (model := bert()).save_pretrained(tmp_path)
    with pytest.raises(gb.UnsupportedError, match="Leave out device_map"):
        type(model).from_pretrained(tmp_path, device_map=device)
    ours, batch = type(model).from_pretrained(tmp_path).to(device), texts()
    assert not ours.use_kernels
    found = loss_of(ours.train(), moved(batch, device))
    torch.testing.assert_close(found.cpu(), loss_of(model, batch))


def test_an_adapter_on_a_model_from_files_changes_its_mode(device, tmp_path):
    bert().save_pretrained(tmp_path)
    base = hf.BertForSequenceClassification.from_pretrained(tmp_path)
    peft.get_peft_model(base, peft.LoraConfig("SEQ_CLS")).to(device)
    assert base.train().training
    assert not base.use_kernels


def test_an_adapter_is_saved_only_if_the_grant_allows(owner, remote, served, tmp_path):
    model = gpt2_with_lora()
    expected = copy.deepcopy(peft.get_peft_model_state_dict(model))
    model.to(gb.torch.device(remote)).save_pretrained(tmp_path / "before")
    torch.testing.assert_close(peft.load_peft_weights(str(tmp_path / "before"), "cpu"), expected)
    train(model, loss_of, lent(texts("words"), owner, remote, served), OPTIMIZERS["sgd"], 1)
    with pytest.raises(gb.PolicyError, match=r"gb\.torch\.save"):
        model.save_pretrained(tmp_path / "after")
    assert not (tmp_path / "after").exists()


def test_the_trainer_is_refused(device, tmp_path):
    model = bert().to(device)
    with pytest.raises(gb.UnsupportedError, match="Write the loop yourself"):
        hf.Trainer(model, hf.TrainingArguments(tmp_path))
    assert model.device == device


def test_a_pipeline_runs_on_the_device_that_it_is_given(device):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
    tokenizer = hf.BertTokenizer({word: id for id, word in enumerate(vocabulary)})
    parts = {"task": "text-classification", "model": bert().eval(), "tokenizer": tokenizer}
    (expected,) = hf.pipeline(**parts)("good film")
    parts["model"].to(device)
    with pytest.raises(gb.UnsupportedError, match=r"device=model\.device"):
        hf.pipeline(**parts)
    (found,) = hf.pipeline(**parts, device=device)("good film")
    assert found == {"label": expected["label"], "score": pytest.approx(expected["score"])}
