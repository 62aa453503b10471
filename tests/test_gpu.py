"""Every CUDA path against the CPU: pytest -m gpu. Without a GPU, test_pretend_cuda.py runs most of these."""

import json
import sys
from contextlib import nullcontext

import pytest
import torch
from methods import (
    OBJECTIVES,
    argv,
    build,
    every_objective,
    every_variant,
    fit,
    needs,
    needs_packages,
    run,
    same,
    torchrun,
    uneven_batch,
)
from methods import SHAPE as MINUTE

import nanofuture as nf
from nanofuture.data.opening import open_corpus
from nanofuture.infer.decode import can_draft
from nanofuture.infer.validation import evaluating, validate
from nanofuture.training import loop
from nanofuture.training.device import place
from nanofuture.training.folder import RunFolder

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.real_gpu
SHAPE = dict(width=128, ffn=128, heads=4, kv_heads=2, seq_len=64)  # wide enough for the fused attention kernels


def gradient(cls, flags, **machine):
    model = build(cls, torch.float32, 0.02, **SHAPE | flags | dict(batch_size=4, micro_batch=2, logit_chunk=64))
    model.cfg.__dict__.update(machine)
    place(model)
    done = fit(model, uneven_batch(T=64))
    return {name: value.cpu() for name, value in done.finished[0].items()}, done.flat_gradient(), model


def check(cls, flags, tolerance, **machine):
    exact, expected, _ = gradient(cls, flags)
    figures, found, model = gradient(cls, flags, device="cuda", **machine)
    same(figures, exact, tolerance)
    assert (found - expected).norm() < tolerance * expected.norm()
    torch.cuda.set_sync_debug_mode("error")
    try:
        fit(model, uneven_batch(T=64))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_variant
@pytest.mark.parametrize(
    ("dtype", "tf32", "tolerance"),
    [pytest.param("float32", *case, marks=real_gpu) for case in [(False, 2e-3), (True, 0.05)]]
    + [("bfloat16", False, 0.05)],
)
def test_a_step_equals_the_cpus_and_never_waits_for_the_gpu(cls, flags, dtype, tf32, tolerance, monkeypatch):
    if not tf32:  # its rounding would hide a small mistake
        monkeypatch.setattr(loop, "tf32", nullcontext)
    check(cls, flags, tolerance, dtype=dtype)


@pytest.mark.parametrize(
    ("slip", "error"),
    [(lambda loss: loss + torch.arange(2).sum(0, keepdim=True), "same device"), (lambda x: x + x.item(), "synchroniz")],
    ids=["an arange with no device", "an item()"],
)
def test_that_check_can_fail(slip, error):
    class Careless(OBJECTIVES["ntp"]):
        def forward(self, batch):
            loss, terms = super().forward(batch)
            return slip(loss).sum(), terms

    with pytest.raises(RuntimeError, match=error):
        check(Careless, {}, 10)  # on the CPU, which is compared first, neither is a mistake


def commands_agree_with_the_cpus(cls, flags, out, capsys, prompt=("--prompt", "def f")):
    """Train in bf16, stop and resume, then sample and evaluate on both devices."""

    def printed(*words):
        capsys.readouterr()
        nf.main(cls, [*map(str, words)])
        return capsys.readouterr().out

    flags = argv(**flags, steps=3, batch_size=2, eval_tokens=32, dtype="bfloat16", out=out)
    printed(*flags, "--stop-at", 2)
    printed("--resume", "--out", out)
    assert nf.progress(out)["step"] == 3 and RunFolder(out).describe()["flags"]["device"] == "cuda"

    sample = ["sample", out, *prompt, "--temperature", 0, "--tokens", 6]
    on_the_cpu = printed(*sample, "--device", "cpu")
    drafts = ["--draft", 2] if prompt and can_draft(nf.load(cls, out)) else []
    assert printed(*sample, "--device", "cuda", *drafts) == on_the_cpu
    assert printed(*sample, "--temperature", 1, "--num-samples", 2, "--dtype", "bfloat16").count("-" * 15) >= 2
    evaluate = ["eval", out, "--json", "--prompts", 1, "--eval-tokens", 32, "--device"]
    found, expected = (json.loads(printed(*evaluate, device)) for device in ("cuda", "cpu"))
    assert found.keys() == expected.keys() and found["val_loss"] == pytest.approx(expected["val_loss"], abs=0.01)


@every_objective
def test_each_script_trains_resumes_samples_and_evaluates(cls, text, tmp_path, capsys):
    flags = MINUTE
    if needs(cls):  # a drafter for another script's run
        nf.train(OBJECTIVES["ntp"], **MINUTE, data=text, steps=2, batch_size=2, device="cpu", out=str(tmp_path / "lm"))
        flags = {"init_from": tmp_path / "lm"}
    commands_agree_with_the_cpus(cls, flags | {"data": text}, tmp_path / "run", capsys)


def test_so_does_fsp_with_its_teacher_on_a_task(tmp_path, capsys):
    flags = dict(layers=2, width=16, ffn=16, heads=2, kv_heads=2, data="star-2-2", summary="revlm")
    commands_agree_with_the_cpus(OBJECTIVES["fsp"], flags, tmp_path, capsys, prompt=())


@needs_packages("transformers")
@pytest.mark.parametrize("script", ["nextlat", "mtp"])
def test_so_does_a_drafter_on_a_frozen_model(script, tmp_path, capsys):
    from test_pretrained import saved

    (tmp_path / "short.txt").write_text("def f(x):\n    return x + 1\n" * 30)  # so that states are reused
    flags = dict(init_from=saved(tmp_path / "llama"), freeze=True, draft_vocab=64, seq_len=128)
    commands_agree_with_the_cpus(OBJECTIVES[script], flags | {"data": tmp_path / "short.txt"}, tmp_path / "run", capsys)


@real_gpu
@every_objective
def test_a_compiled_step_equals_the_cpus(cls):
    check(cls, {}, 0.05, dtype="bfloat16", compile=True, optimizer="adamw")


@real_gpu
@every_variant
def test_drafting_equals_plain_decoding(cls, flags):
    model = build(cls, torch.float32, **SHAPE | flags).cuda()
    plain, drafted = ([t.id for t in nf.generate(model, [1, 2, 3], 80, nf.Sampler(0), draft)] for draft in (0, "auto"))
    assert plain == drafted
    model.cfg.dtype = "bfloat16"
    with evaluating(model):
        assert len(list(nf.generate(model, [1, 2, 3], 80, nf.Sampler(), 4))) == 80


@real_gpu
@pytest.mark.parametrize("data", ["star-2-4", "siblings-2"])
def test_a_task_scores_as_on_the_cpu(data, tmp_path):
    model = nf.train(OBJECTIVES["fsp"], data=data, steps=600, lr=0.005, eval_every=0, out=str(tmp_path))
    found = RunFolder(tmp_path).lines()[-1]
    expected = validate(nf.load(type(model), tmp_path), open_corpus(data), model.cfg.eval_tokens)
    assert model.device.type == "cuda" and found["accuracy"] > 0.1
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=0.01)


@real_gpu
def test_nccl_resume_and_loading_on_the_cpu(text, tmp_path):
    flags = argv(**SHAPE, data=text, steps=20, batch_size=16, dtype="bfloat16", out=tmp_path)
    run(*torchrun(min(torch.cuda.device_count(), 2)), "hilp.py", *flags, "--stop-at", 10)
    run(sys.executable, "hilp.py", *flags, "--resume")
    lines = RunFolder(tmp_path).lines()
    assert lines[-2]["ntp"] < lines[0]["ntp"] and nf.load(OBJECTIVES["hilp"], tmp_path).device.type == "cpu"


@real_gpu
@every_objective
def test_1b_fits_40_gb(cls, tmp_path):
    total = torch.cuda.get_device_properties(0).total_memory
    if total < 40e9:
        pytest.skip("needs 40 GB")
    torch.cuda.set_per_process_memory_fraction(40e9 / total)
    try:
        nf.train(cls, **needs(cls), size="1b", steps=2, batch_size=2, out=tmp_path)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert nf.progress(tmp_path)["step"] == 2


@real_gpu
def test_1b_starts_as_typed(tmp_path):
    if torch.cuda.get_device_properties(0).total_memory < 79e9:
        pytest.skip("needs 80 GB")
    done = run(sys.executable, "hilp.py", "--size", "1b", "--steps", 3, "--out", tmp_path)
    assert "bfloat16, compiled" in done.stderr and "smoke test" in done.stderr
