"""Every script takes every kind of data."""

import pytest
import torch
from methods import OBJECTIVES, SHAPE, needs

import nanofuture as nf
from nanofuture.training.folder import RunFolder
from nanofuture.training.settings import corpus_of
from ntp import NTP

pytest.importorskip("transformers")
from test_chats import chat, edited, written  # noqa: E402
from test_pretrained import TOKENS, reference, saved  # noqa: E402
from test_records import plain  # noqa: E402, F401


def uneven_chats(path):
    return written(path, [chat(f"f{i}", "return x " * (1 + i % 7), *["more", "x += 1"] * (i % 3)) for i in range(60)])


@pytest.mark.parametrize("kind", ["text", "task", "pairs", "chats"])
@pytest.mark.parametrize("script", OBJECTIVES)
def test_every_script_takes_every_kind_of_data(script, kind, plain, text, tmp_path):  # noqa: F811
    cls = OBJECTIVES[script]
    pairs = [{"q": f"{i}=", "a": "abcdefg" * (1 + i % 9)} for i in range(60)]
    (tmp_path / "task.py").write_text(
        "import nanofuture as nf\nclass Echo(nf.Task):\n    def example(self, rng, split):\n"
        "        return f'{rng.randint(200)}=', 'abcdefghij'\n"
    )
    flags = {name: value for name, value in SHAPE.items() if name != "seq_len"} | needs(cls)
    flags = {
        "text": flags | dict(data=text, seq_len=16),
        "task": flags | dict(data=tmp_path / "task.py"),
        "pairs": flags | dict(data=written(tmp_path / "a.jsonl", pairs), prompt_field="q", answer_field="a"),
        "chats": dict(data=uneven_chats(tmp_path / "b.jsonl"), init_from=plain),
    }[kind]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nanofuture.data.examples.TEST_EXAMPLES", 32)
        patch.setattr("nanofuture.infer.validation.SAMPLE_TOKENS", 512)
        model = nf.train(cls, steps=2, batch_size=4, eval_tokens=512, device="cpu", out=tmp_path / "run", **flags)
    if kind in ("pairs", "chats"):
        assert len({batch.inputs.size(1) for batch in corpus_of(model.cfg).validation(model.cfg, 512)}) > 1
    line = RunFolder(tmp_path / "run").lines()[-1]
    assert line["step"] == 2 and 0 < line["val_loss"] < 9


def test_weights_in_fp32_are_not_rounded_to_the_dtype_in_their_config(tmp_path):
    folder = saved(tmp_path / "model")
    edited(folder, "config.json", dtype="bfloat16")
    model, theirs = nf.load(NTP, folder), reference(folder)
    assert torch.equal(model.lm.embed.weight, theirs.model.embed_tokens.weight)
    torch.testing.assert_close(model.lm(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=1e-4)
