"""Export to transformers, and the real lm-evaluation-harness on local task files."""

import gzip
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from methods import OBJECTIVES, ROOT, every_objective, refusal, same, train
from methods import run as command

import nanofuture as nf
from hilp import HiLP
from ncp import NCP
from ntp import NTP

TEXTS = [
    "def f1(x):\n    x += 1234567\n\n\n",
    "naïve café é 日本語のテキスト 🙂👨‍👩‍👧 Ελληνικά",
    "a <|endoftext|> b",
    "  it's  \n \n\t DON'T\r\n  x  ",
]


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    return train(HiLP, text, tmp_path_factory.mktemp("run"), steps=80, lr=0.03, seq_len=32).cfg.out


def exported(cls, run, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    nf.main(cls, ["export", str(run), str(folder)])
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("hilp", "bytes"),
        ("ntp", "gpt2"),
        ("ntp", "cl100k_base"),
        ("mtp", "bytes"),
        ("nextlat", "bytes"),
        ("fsp", "bytes"),
    ],
)
@pytest.mark.slow
def test_an_export_matches_ours(script, name, text, tmp_path, request):
    if name != "bytes":
        request.getfixturevalue("reference_data")
    cls, ours = OBJECTIVES[script], nf.Tokenizer(name)
    tie = name != "bytes"  # a head from zero scores tokens that it saw equally often alike, and rounding picks one
    model = train(cls, text, tmp_path / "run", tie=tie, tokenizer=name, seq_len=96, batch_size=1, lr=0.05)
    qwen, theirs = exported(cls, tmp_path / "run", tmp_path / "hf")
    assert qwen.num_parameters() == sum(p.numel() for p in model.lm.parameters())
    assert not list((tmp_path / "hf").glob("*.py")) and theirs.eos_token_id == ours.eot
    with open(torch.nn.modules.module.__file__, encoding="utf-8") as file:
        source = file.read()
    assert theirs.encode(source) == ours.encode(source).tolist()
    padded = theirs([text + theirs.eos_token for text in TEXTS], padding=True, return_tensors="pt")
    for prompt, ids, mask in zip(TEXTS, padded["input_ids"], padded["attention_mask"].bool()):
        assert ids[mask].tolist() == [*ours.encode(prompt).tolist(), ours.eot]
        assert theirs.pad_token_id not in ids[mask]  # or a collator would drop that token from the loss
    assert qwen(**padded).logits.isfinite().all()
    for prompt in TEXTS:
        ids = ours.encode(prompt).tolist()
        assert theirs.encode(prompt) == ids and theirs.decode(ids) == prompt
        with torch.no_grad():
            same(qwen(torch.tensor([ids])).logits, model.lm(torch.tensor([ids])), 1e-4)
        made = qwen.generate(**theirs(prompt, return_tensors="pt"), max_new_tokens=8, do_sample=False)[0, len(ids) :]
        tokens = nf.generate(model, ids, 8, nf.Sampler(0), stop=ours.eot)
        assert theirs.decode(made, skip_special_tokens=True) == ours.decode(token.id for token in tokens)


def identity_rope(lm):
    lm.blocks[0].attention.angles = lambda positions: nf.rope_angles(0 * positions, 8)


def late_rope(lm):
    lm.blocks[0].attention.angles = lambda positions: nf.rope_angles(positions.clamp(max=80), 8)


ALTERATIONS = {
    "no rope": identity_rope,
    "only at late positions": late_rope,
    "capped logits": lambda lm: lm.head.register_forward_hook(lambda _, __, z: 15 * (z / 15).tanh()),
    "another mlp": lambda lm: setattr(lm.blocks[0], "mlp", torch.nn.Linear(16, 16)),
    "a bias": lambda lm: setattr(lm.blocks[0].attention, "out", torch.nn.Linear(16, 16)),
}


@pytest.mark.parametrize("alter", ALTERATIONS.values(), ids=ALTERATIONS)
def test_an_altered_backbone_is_not_exported(alter, text, tmp_path):
    class Altered(NTP):
        def __init__(self, cfg: nf.Config):
            super().__init__(cfg)
            alter(self.lm)

    train(Altered, text, tmp_path / "run", seq_len=96, steps=1, eval_tokens=96, tie=True, zero_init=False)
    assert "alters the backbone" in refusal(Altered, "export", tmp_path / "run", tmp_path / "hf")
    assert not (tmp_path / "hf").exists()


def test_an_export_goes_into_a_mount_and_follows_the_umask(run, tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    rename = os.replace

    def within_the_mount(source, target):
        assert Path(source).is_relative_to(tmp_path) == Path(target).is_relative_to(tmp_path)
        rename(source, target)

    monkeypatch.setattr(os, "replace", within_the_mount)
    before = os.umask(0o027)
    try:
        exported(HiLP, run, tmp_path)
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir() if path.name != "lost+found"}
    assert set(modes.values()) == {0o640} and "model.safetensors" in modes


@pytest.mark.slow
def test_an_export_loads_in_transformers_4(text, tmp_path, reference_data):
    """NANOFUTURE_TRANSFORMERS_4 names a folder where it is installed, as .ci/run does."""
    if "NANOFUTURE_TRANSFORMERS_4" not in os.environ:
        pytest.skip("NANOFUTURE_TRANSFORMERS_4 is not set")
    model, ours = train(NTP, text, tmp_path / "run", tokenizer="gpt2", seq_len=64, eval_tokens=64), nf.Tokenizer("gpt2")
    exported(NTP, tmp_path / "run", tmp_path / "hf")
    script = f"""import torch, transformers
assert transformers.__version__.startswith("4.")
tokenizer, model = (c.from_pretrained("hf") for c in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM))
rows = tokenizer([text + tokenizer.eos_token for text in {TEXTS!r}], padding=True, return_tensors="pt")
model.generate(**rows, max_new_tokens=1)
torch.save([dict(rows), model(**rows).logits], "found.pt")"""
    command(
        sys.executable,
        "-c",
        script,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.environ["NANOFUTURE_TRANSFORMERS_4"]},
    )
    rows, logits = torch.load(tmp_path / "found.pt")
    for prompt, ids, mask, z in zip(TEXTS, rows["input_ids"], rows["attention_mask"].bool(), logits, strict=True):
        assert ids[mask].tolist() == [*ours.encode(prompt).tolist(), ours.eot]
        same(z[mask], model.lm(ids[mask][None])[0], 1e-4)


EVERYDAY_USE = """import json, torch, transformers
tokenizer, model = (c.from_pretrained("hf") for c in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM))
prompts, rows = ["def f1(x):\\n    x +=", "def", "a <|unused 100256|>"], model.config.vocab_size

def written(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return model.generate(**batch, max_new_tokens=3, do_sample=False)[:, batch["input_ids"].size(1) :].tolist()

found = dict(version=transformers.__version__, ids=tokenizer(prompts)["input_ids"], prompts=prompts)
found |= dict(batched=written(prompts), single=[written([prompt])[0] for prompt in prompts])
pipeline = transformers.pipeline("text-generation", "hf", device="cpu")
found["length"] = len(pipeline("def", eos_token_id=rows - 1, return_tensors=True)[0]["generated_token_ids"])
tokenizer.add_tokens(["<new>"])
model.resize_token_embeddings(len(tokenizer))
found |= dict(new=tokenizer.encode("<new>"), resized=written(prompts))
found["loss"] = model(ids := torch.tensor([tokenizer.encode("<new>" + tokenizer.eos_token)]), labels=ids).loss.item()
print(json.dumps(found))"""


@pytest.mark.parametrize(("version", "T"), [("5", 24), ("4", 24), ("4", 20)])
@pytest.mark.slow
def test_batches_pipelines_and_new_tokens_work(version, T, text, tmp_path, reference_data):
    if version == "4" and "NANOFUTURE_TRANSFORMERS_4" not in os.environ:
        pytest.skip("NANOFUTURE_TRANSFORMERS_4 is not set")
    flags = dict(tokenizer="cl100k_base", seq_len=T, eval_tokens=T, batch_size=1, tie=True, zero_init=False, lr=0.03)
    model, ours = train(NTP, text, tmp_path / "run", **flags), nf.Tokenizer("cl100k_base")
    nf.main(NTP, ["export", str(tmp_path / "run"), str(tmp_path / "hf")])
    env = os.environ | ({"PYTHONPATH": os.environ["NANOFUTURE_TRANSFORMERS_4"]} if version == "4" else {})
    found = json.loads(command(sys.executable, "-c", EVERYDAY_USE, cwd=tmp_path, env=env).stdout)
    assert found["version"][0] == version and found["ids"] == [ours.encode(p).tolist() for p in found["prompts"]]
    expected = [[token.id for token in nf.generate(model, p, 3, nf.Sampler(0))] for p in found["prompts"]]
    assert found["batched"] == found["single"] == found["resized"] == expected
    assert found["length"] == (21 if T == 20 else T)
    assert found["new"] == [model.cfg.vocab_size] and 0 < found["loss"] < 30  # an id that is not suppressed


@pytest.mark.parametrize("moved", [0, 2])
@pytest.mark.slow
def test_a_killed_export_leaves_nothing_that_loads(moved, run, tmp_path):
    script = f"""import os, pathlib, signal, nanofuture as nf, hilp
left = [pathlib.Path.replace] * {moved}
pathlib.Path.replace = lambda *paths: left.pop()(*paths) if left else os.kill(os.getpid(), signal.SIGKILL)
nf.main(hilp.HiLP, ["export", {run!r}, {str(tmp_path)!r}])"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 1 + moved
    assert not (tmp_path / "config.json").exists() and "not an empty folder" in refusal(HiLP, "export", run, tmp_path)


def test_export_refuses(run, text, tmp_path):
    assert "Qwen3 lacks" in refusal(NCP, "export", train(NCP, text, tmp_path / "a").cfg.out, tmp_path / "hf")
    assert "--qk-norm head" in refusal(
        NTP, "export", train(NTP, text, tmp_path / "b", qk_norm="layer").cfg.out, tmp_path / "hf"
    )
    assert not (tmp_path / "hf").exists()
    assert "not an empty folder" in refusal(HiLP, "export", run, run)


def write_task(folder, name, records, **spec):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    data = {"data_files": {"test": str(folder / f"{name}.jsonl")}, "cache_dir": str(folder / "cache")}
    spec = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"} | spec
    (folder / f"{name}.yaml").write_text(json.dumps(spec))


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    contexts = ["def f1(x):\n    ", "def f22(x", "    x += 4\n" * 9 + "    ret", "é日本 def", "d"]
    records = [
        {"q": q, "a": a, "options": [a, "zq", "é"]} for q, a in zip(contexts, ["x +=", "):", "urn", " f", "ef f"])
    ]
    fields = dict(doc_to_text="q", doc_to_target="a", target_delimiter="")
    write_task(
        folder,
        "choose",
        records,
        **fields | dict(doc_to_target=0),
        output_type="multiple_choice",
        doc_to_choice="options",
    )
    write_task(
        folder, "likely", [*records, {"q": "", "a": "def", "options": []}], **fields, output_type="loglikelihood"
    )
    write_task(folder, "rolling", records, doc_to_text="", doc_to_target="q", output_type="loglikelihood_rolling")
    generation = {"until": ["\n", " 1"], "max_gen_toks": 4, "do_sample": False}
    write_task(folder, "write", records, **fields, output_type="generate_until", generation_kwargs=generation)
    return folder


def scores(cls, run, folder, names, capsys, *more):
    nf.main(cls, ["eval", str(run), "--json", "--tasks", names, "--include-path", str(folder), *more])
    return json.loads(capsys.readouterr().out)["tasks"]


def numbers(results):
    return {(task, k): v for task, row in results.items() for k, v in row.items() if "," in k and "stderr" not in k}


def test_the_harness_scores_our_adapter_as_it_scores_the_export(run, tasks, tmp_path, capsys):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from nanofuture.extras.harness import Adapter

    names = ["choose", "likely", "rolling", "write"]
    exported(HiLP, run, tmp_path)
    options = dict(
        tasks=names, task_manager=TaskManager(include_path=str(tasks), include_defaults=False), bootstrap_iters=0
    )
    theirs = simple_evaluate("hf", {"pretrained": str(tmp_path), "dtype": "float32"}, device="cpu", **options)
    ours = simple_evaluate(Adapter(nf.load(HiLP, run)), **options)
    texts = [[sample["resps"] for sample in found["samples"]["write"]] for found in (ours, theirs)]
    assert texts[0] == texts[1] and len({str(text) for text in texts[0]}) > 2
    capsys.readouterr()
    found = scores(HiLP, run, tasks, ",".join(names), capsys)
    assert numbers(found) == pytest.approx(numbers(theirs["results"]), rel=1e-4)


@every_objective
@pytest.mark.slow
def test_the_harness_runs_every_objective(cls, text, tasks, tmp_path, capsys):
    found = scores(cls, train(cls, text, tmp_path).cfg.out, tasks, "choose,rolling,write", capsys)
    assert 5 < found["rolling"]["bits_per_byte,none"] < 8.1 and {"choose", "write"} < found.keys()


def test_a_continuation_longer_than_the_context_is_scored_whole(run):
    from nanofuture.extras.harness import Adapter

    adapter = Adapter(nf.load(HiLP, run))
    adapter.model.lm.norm.weight.data.zero_()
    ((log_p, _),) = adapter._loglikelihood_tokens([([1, 2], [65] * 100)])
    assert log_p == pytest.approx(-100 * torch.tensor(257).log().item(), rel=1e-5)


def test_humaneval_prompts_generate_and_running_code_needs_the_opt_in(run, reference_data, tmp_path, capsys):
    with gzip.open(reference_data / "HumanEval.jsonl.gz", "rt") as file:
        records = [json.loads(line) for line in file]
    generation = {"until": ["\ndef", "\nclass"], "max_gen_toks": 40, "do_sample": False}
    spec = dict(doc_to_text="prompt", doc_to_target="canonical_solution", output_type="generate_until")
    write_task(tmp_path, "code", records, **spec, generation_kwargs=generation, unsafe_code=True)
    assert "--confirm-run-unsafe-code" in refusal(HiLP, "eval", run, "--tasks", "code", "--include-path", tmp_path)
    found = scores(HiLP, run, tmp_path, "code", capsys, "--confirm-run-unsafe-code", "--limit", "3")
    assert found["code"]["exact_match,none"] == 0
