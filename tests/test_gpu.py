"""Every CUDA path against the CPU: pytest -m gpu."""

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
    run,
    same,
    torchrun,
    uneven_batch,
)

import nanofuture as nf
from nanofuture.data.opening import open_corpus
from nanofuture.infer.validation import evaluating, validate
from nanofuture.training import loop
from nanofuture.training.device import place
from nanofuture.training.folder import RunFolder

pytestmark = pytest.mark.gpu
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
    ("dtype", "tf32", "tolerance"), [("float32", False, 2e-3), ("float32", True, 0.05), ("bfloat16", False, 0.05)]
)
def test_a_step_equals_the_cpus_and_never_waits_for_the_gpu(cls, flags, dtype, tf32, tolerance, monkeypatch):
    if not tf32:  # its rounding would hide a small mistake
        monkeypatch.setattr(loop, "tf32", nullcontext)
    check(cls, flags, tolerance, dtype=dtype)


@every_objective
def test_so_does_a_compiled_one(cls):
    check(cls, {}, 0.05, dtype="bfloat16", compile=True, optimizer="adamw")


@every_variant
def test_drafting_equals_plain_decoding(cls, flags):
    model = build(cls, torch.float32, **SHAPE | flags).cuda()
    plain, drafted = ([t.id for t in nf.generate(model, [1, 2, 3], 80, nf.Sampler(0), draft)] for draft in (0, "auto"))
    assert plain == drafted
    model.cfg.dtype = "bfloat16"
    with evaluating(model):
        assert len(list(nf.generate(model, [1, 2, 3], 80, nf.Sampler(), 4))) == 80


@pytest.mark.parametrize("data", ["star-2-4", "siblings-2"])
def test_a_task_scores_as_on_the_cpu(data, tmp_path):
    model = nf.train(OBJECTIVES["fsp"], data=data, steps=600, lr=0.005, eval_every=0, out=str(tmp_path))
    found = RunFolder(tmp_path).lines()[-1]
    expected = validate(nf.load(type(model), tmp_path), open_corpus(data), model.cfg.eval_tokens)
    assert model.device.type == "cuda" and found["accuracy"] > 0.1
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=0.01)


def test_nccl_resume_and_loading_on_the_cpu(text, tmp_path):
    flags = argv(**SHAPE, data=text, steps=20, batch_size=16, dtype="bfloat16", out=tmp_path)
    run(*torchrun(min(torch.cuda.device_count(), 2)), "hilp.py", *flags, "--stop-at", 10)
    run(sys.executable, "hilp.py", *flags, "--resume")
    lines = RunFolder(tmp_path).lines()
    assert lines[-2]["ntp"] < lines[0]["ntp"] and nf.load(OBJECTIVES["hilp"], tmp_path).device.type == "cpu"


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


def test_1b_starts_as_typed(tmp_path):
    if torch.cuda.get_device_properties(0).total_memory < 79e9:
        pytest.skip("needs 80 GB")
    done = run(sys.executable, "hilp.py", "--size", "1b", "--steps", 3, "--out", tmp_path)
    assert "bfloat16, compiled" in done.stderr and "smoke test" in done.stderr
