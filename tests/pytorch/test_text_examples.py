"""The text examples, with a tiny model in a folder in place of a pretrained one."""

import pytest
import torch_lora
import torch_text
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

SIZES = {"vocab_size": 80, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(model, texts, folder):
    tokenizer = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(special_tokens=["[PAD]", "[UNK]", "[CLS]"])
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(
        folder
    )
    model.save_pretrained(folder)
    return str(folder)


def test_the_encoder_learns_to_classify(tmp_path):
    """Without dropout, a model that starts from nothing learns within the example's 18 steps."""
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = hf.BertModel(hf.BertConfig(**SIZES, **dropout, intermediate_size=32))
    assert torch_text.main(saved(model, torch_text.messages()["message"], tmp_path), 0.01) > 0.8


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_decoder_learns_and_writes(tmp_path):
    config = hf.GPT2Config(**SIZES, initializer_range=0.1, bos_token_id=2, eos_token_id=0)
    folder = saved(hf.GPT2LMHeadModel(config), torch_lora.notes(), tmp_path)
    first, last, text = torch_lora.main(folder)
    assert last < 0.8 * first
    assert text.startswith("[CLS] Inspection note : the")
    assert len(text.split()) == 5 + 8
