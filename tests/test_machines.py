"""Machines that we cannot test on, simulated, and versions of torch that are yet to come."""

import importlib.util
import os
import pkgutil
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from methods import ROOT, SHAPE, argv, build, fit, needs_packages, plan, pretend_gpu, refusal, run, train, uneven_batch

import nanofuture as nf
from hilp import HiLP
from mtp import MTP
from nanofuture.data.opening import open_corpus
from nanofuture.fast.compiling import tf32
from nanofuture.infer import prompts
from nanofuture.infer.validation import validate
from nanofuture.training import loop, memory
from ntp import NTP


@pytest.mark.slow
def test_what_the_machine_lacks(text, tmp_path, monkeypatch):
    base = ["--data", text, "--out", tmp_path / "run", "--device", "cpu"]
    assert "no device cuda:99" in refusal(NTP, *base, "--device", "cuda:99")
    with monkeypatch.context() as patch:
        patch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**21, "SC_PAGE_SIZE": 4096}.get)
        assert "20.2 GB for weights" in refusal(HiLP, "--size", "1b", "--device", "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(memory, "container_limits", lambda: [10**8])
        assert "cpu has 0.1 GB" in refusal(NTP, *base, "--size", "small")
    assert not (tmp_path / "run").exists()
    with monkeypatch.context() as patch:
        patch.setattr(NTP, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        assert "out of memory; start a run" in refusal(NTP, *base)
    train(NTP, text, tmp_path / "done")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert "'.[pretrained]'" in refusal(NTP, "export", tmp_path / "done", tmp_path / "hf")


@pytest.mark.slow
def test_without_a_compiler_the_same_command_goes_on_uncompiled(text, tmp_path):
    command = [sys.executable, "ntp.py", *argv(**SHAPE, data=text, steps=2, device="cpu", out=tmp_path / "run")]
    env = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([*command, "--compile"], cwd=ROOT, env=env, capture_output=True, text=True)
    assert "pass --no-compile" in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
    run(*command, "--no-compile", env=env)


@pytest.mark.parametrize(
    ("cgroup", "files", "limits"),
    [
        ("0::/", {"memory.max": "1000\n"}, {1000}),
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max\n", "slurm/job/memory.max": "7\n"}, {7}),
        ("4:memory:/docker/abc\n3:cpu:/x", {"memory/memory.limit_in_bytes": "5\n", "x/memory.max": "1"}, {5}),
        (None, {}, set()),
    ],
    ids=["docker", "slurm", "cgroup v1", "macOS"],
)
def test_a_containers_limit_is_found(cgroup, files, limits, tmp_path):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert set(memory.container_limits(tmp_path)) == limits


@pytest.mark.slow
def test_1b_on_an_h100_is_a_compiled_bf16_smoke_test(monkeypatch):
    pretend_gpu(monkeypatch, 9, 80e9)
    cfg = plan(HiLP, {"size": "1b"})[0]
    assert (cfg.device, cfg.dtype, cfg.compile, cfg.steps, cfg.vocab_size) == ("cuda", "bfloat16", True, 50, 100_352)
    assert (cfg.micro_batch, bool(cfg.recompute)) == (2, False)  # as it has run there


def test_a_p100_runs_uncompiled(monkeypatch, capsys):
    pretend_gpu(monkeypatch, 6, 16e9)
    cfg = plan(NTP, {"size": "124m", "micro_batch": 4, "recompute": False})[0]
    assert (cfg.dtype, cfg.compile) == ("float32", False) and "too old for Triton" in capsys.readouterr().err


def score_in_the_harness(model):
    from nanofuture.extras.harness import Adapter

    Adapter(model).loglikelihood([SimpleNamespace(args=("a", "b"))])


def decode_bare(model):
    for _ in nf.generate(model, [1], 9, nf.Sampler(), "auto"):
        assert torch.backends.cuda.cudnn_sdp_enabled() and torch.is_grad_enabled()


def heal_a_word(model):
    codec = SimpleNamespace(model=None, vocabulary={0: b"a", 1: b"ab"}, alphabetical=[(b"a", 0), (b"ab", 1)])
    prompts.heal(model, codec, [[0, 0]], [nf.Sampler()])


@pytest.mark.parametrize(
    ("use", "cudnn"),
    [
        pytest.param(lambda model: fit(model, uneven_batch()), True, id="training"),
        pytest.param(decode_bare, False, id="decoding"),
        pytest.param(lambda model: validate(model, open_corpus("star-2-3"), 16), False, id="a task"),
        pytest.param(heal_a_word, False, id="healing"),
        pytest.param(score_in_the_harness, False, id="the harness", marks=needs_packages("lm_eval")),
    ],
)
def test_only_training_may_attend_with_cudnn(use, cudnn, monkeypatch):
    attention, seen = F.scaled_dot_product_attention, set()

    def watched(*args, **options):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    use(build(MTP, vocab_size=257, tokenizer="bytes"))
    assert seen == {cudnn} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("device", "dtype", "on"), [("cuda", "float32", True), ("cuda", "bfloat16", False), ("cpu", "float32", False)]
)
def test_tf32_is_for_the_forward_and_backward_of_fp32_on_cuda(device, dtype, on, text, tmp_path, monkeypatch):
    elsewhere = SimpleNamespace(device=torch.device(device), cfg=nf.Config(dtype=dtype))
    monkeypatch.setattr(loop, "tf32", lambda _: tf32(elsewhere))
    seen = set()

    def note(where):
        seen.add((where, torch.backends.cuda.matmul.allow_tf32))

    class Watched(NTP):
        def __init__(self, cfg: nf.Config):
            super().__init__(cfg)
            self.lm.norm.register_forward_hook(lambda *_: note("forward" if self.lm.training else "scoring"))
            self.lm.norm.weight.register_hook(lambda _: note("backward"))

    monkeypatch.setattr(nf.Optimizer, "step", lambda *_: note("update"))
    train(Watched, text, tmp_path)
    assert seen == {("forward", on), ("backward", on), ("scoring", False), ("update", False)}
    assert torch.get_float32_matmul_precision() == "highest"


def test_ddp_neither_warns_nor_sends_buffers_in_each_step(monkeypatch):
    monkeypatch.setattr(loop, "ranks", lambda: 2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with warnings.catch_warnings(action="error"):
            assert not nf.Run(build(NTP), uneven_batch, []).ddp.will_sync_module_buffers()
    finally:
        dist.destroy_process_group()


def test_every_private_name_of_torchs_that_we_use_is_still_there():
    source = "".join(path.read_text() for path in [*ROOT.glob("*.py"), *(ROOT / "nanofuture").rglob("*.py")])
    source = re.sub(r"from (torch\S*) import (\w+)", r"\1.\2", source)
    private = {name for name in re.findall(r"\btorch(?:\.\w+)+", source) if re.search(r"\._[a-zA-Z]", name)}
    assert "torch._subclasses.FakeTensorMode" in private
    for name in private:
        pkgutil.resolve_name(name)
