"""The workloads that train, through their `main`. Each checks its own answer, and exits if it is wrong."""

import contextlib
import os
import re
import runpy

import pytest
from support import ROOT


@pytest.fixture
def run(small, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "workloads")
    monkeypatch.setattr("common.start", lambda args: contextlib.nullcontext(small))

    def run(script, *arguments):
        runpy.run_path(str(ROOT / "workloads" / f"{script}.py"))["main"]([*map(str, arguments)])
        return capsys.readouterr().out

    return run


def test_training_learns_the_digits_through_a_pause_a_resume_and_a_kill(run):
    out = run("training", "--steps", 45)
    assert int(re.search(r"bit for bit. (\d+) of 297", out)[1]) > 255
    assert "Agrees with one process" in out


def test_finetuning_changes_only_the_top_of_an_encoder(run, tmp_path):
    if os.environ.get("CI") != "true":
        pytest.importorskip("transformers")
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    (before := tmp_path / "before").mkdir()
    (before / "vocab.txt").write_text("\n".join(words))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes))
    encoder.save_pretrained(before)
    for word in "good", "bad":
        (folder := tmp_path / "texts" / word).mkdir(parents=True)
        for number in range(40):
            (folder / f"{number}.txt").write_text(f"{word} " * (1 + number % 3) + "film")

    options = "--epochs", 12, "--rate", 0.01, "--workers", 4, "--save", tmp_path / "after"
    out = run("finetune", tmp_path / "texts", "--model", before, *options)
    assert re.search(r"epoch 12: .* accuracy 100.0%", out), out
    after = transformers.BertModel.from_pretrained(tmp_path / "after").state_dict()
    changed = [name for name, weight in encoder.state_dict().items() if not torch.equal(weight, after[name])]
    assert changed and all(name.startswith(("encoder.layer.1.", "pooler.")) for name in changed)
    with pytest.raises(SystemExit, match="subfolder for each"):
        run("finetune", before)
