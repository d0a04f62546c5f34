"""The examples, under `torchrun`."""

import re

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, finish, torchrun

pytestmark = pytest.mark.slow

GOSSIP = ROOT / "examples" / "gossip"
# 60 rounds of two streams to one neighbour, with 7,510 values in 30 blocks.
SIXTY_ROUNDS = round(60 * 2 * (7510 * 2 / 8 + 30 * 4) / 1e6, 2)


def accuracy_and_megabytes(*command):
    output = finish(torchrun(2, *command))
    return tuple(map(float, re.search(r"test accuracy (.*)%, after sending (.*) MB", output).groups()))


def test_the_own_loop_example(new_interpreters):
    assert accuracy_and_megabytes(ROOT / "examples" / "own_loop.py")[0] > 90


@pytest.mark.parametrize(("script", "library"), [("plain_loop.py", "torch"), ("with_accelerate.py", "accelerate")])
def test_sites_that_hold_half_the_digits_learn_all(script, library):
    pytest.importorskip(library)
    accuracy, megabytes = accuracy_and_megabytes(GOSSIP / script)
    assert accuracy > 90
    assert megabytes == SIXTY_ROUNDS


def test_lightning_trains_and_resumes(tmp_path):
    pytest.importorskip("lightning")
    command = [GOSSIP / "with_lightning.py", "--out", tmp_path, "--epochs"]
    assert accuracy_and_megabytes(*command, 1)[1] == round(SIXTY_ROUNDS / 6, 2)
    accuracy, megabytes = accuracy_and_megabytes(*command, 6)
    assert accuracy > 90
    assert megabytes == SIXTY_ROUNDS


def test_the_trainer_fine_tunes_and_resumes_exactly(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    torch.manual_seed(0)
    sizes = transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=1, n_head=2, bos_token_id=8, eos_token_id=8)
    transformers.GPT2LMHeadModel(sizes).save_pretrained(tmp_path / "base")
    transformers.GPT2Tokenizer({c: i for i, c in enumerate("abcdefgh")}, []).save_pretrained(tmp_path / "base")
    (tmp_path / "text.txt").write_text("abcd" * 400 + "efgh" * 400)
    options = ["--model", tmp_path / "base", "--out", tmp_path, "--steps", 60, "--save-steps", 35, "--tokens", 8]
    command = torchrun(2, GOSSIP / "with_trainer.py", tmp_path / "text.txt", *options, "--lr", 0.02)
    before, after = map(float, re.search(r"held-out loss (.*) -> (.*),", finish(command)).groups())
    assert after < before / 4  # on the second site's letters, though it is the first site's model
    unbroken = load_file(tmp_path / "model" / "model.safetensors")
    unbroken = {name: tensor.clone() for name, tensor in unbroken.items()}
    finish(command)  # from the last checkpoint, where nothing is left to do
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), unbroken, rtol=0, atol=0)
    for last in tmp_path.glob("site-*/checkpoint-60"):
        last.rename(last.with_name("set-aside"))
    finish(command)
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), unbroken, rtol=0, atol=0)


def test_the_text_example_trains_only_its_last_layer(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "film", "book"]
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    base = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), initializer_range=0.2, **sizes))
    base.save_pretrained(tmp_path / "base")
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "base")
    rows = [f"a {mood} {thing},{mood}" for mood in ("good", "bad") for thing in ("film", "book")]
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows * 20]))
    options = ["--model", tmp_path / "base", "--steps", 80, "--lr", 0.01, "--out", tmp_path / "tuned"]
    output = finish(torchrun(2, ROOT / "examples" / "finetune_text.py", tmp_path / "texts.csv", *options))
    assert "test accuracy 100.0%" in output
    layers = zip(
        base.encoder.layer, transformers.BertModel.from_pretrained(tmp_path / "tuned").encoder.layer, strict=True
    )
    assert [torch.equal(old.output.dense.weight, new.output.dense.weight) for old, new in layers] == [True, False]
