"""Starting from Llama and Qwen3 models. transformers is the reference."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from methods import OBJECTIVES, ROOT, every_objective, refusal, same
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import data
import nanofuture as nf
from hilp import HiLP
from nanofuture.data.opening import open_corpus
from nanofuture.extras import hub
from nanofuture.extras.lab.decoding import PEERS, Setting, timed
from nanofuture.training.folder import RunFolder
from nextlat import NextLat
from ntp import NTP

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
TEXTS = ["def f1(x):\n    x += 1234\n\n", "naïve café 日本語 🙂", "  it's  \n\t DON'T "]
TOKENS = torch.randint(300, (2, 200), generator=torch.Generator().manual_seed(0))  # longer than --seq-len
# Of six frequencies, two stay, two are slowed in part and two in full.
LLAMA3 = dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=64)
SHORT = dict(steps=3, seq_len=16, batch_size=2, eval_tokens=64, device="cpu")


def tokenizer_like(kind):
    """Byte-level BPE, as in Qwen3; or as in Llama 2, with marked spaces, byte tokens and a start token."""
    special = ["<s>", "</s>", "<|user|>"]
    backend = Tokenizer(models.BPE(byte_fallback=kind == "llama2"))
    if kind == "llama2":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special + [f"<0x{i:02X}>" for i in range(256)])
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator([f"def f{i}(x): x += {i * i} return x" for i in range(50)], trainer)
    stored = json.loads(backend.to_str())
    stored["added_tokens"] = stored["added_tokens"][:3]  # the byte tokens are ordinary ones
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(stored)), eos_token="</s>")


def saved(folder, family="llama", tied=True, shard="1GB", dtype=torch.float32, tokenizer="bytes", rope=None):
    """A small random model, in which every setting differs from our default."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, vocab_size=320, hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=12, rms_norm_eps=1e-2, max_position_embeddings=256, tie_word_embeddings=tied,
        rope_parameters={"rope_type": "default", "rope_theta": 50.0} | (rope or {}), bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for p in model.parameters():
            p.add_(0.2 * torch.randn_like(p))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        tokenizer_like(tokenizer).save_pretrained(folder)
    return str(folder)


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    "options",
    [{}, dict(tied=False, shard="30KB"), dict(dtype=torch.bfloat16, tokenizer="llama2"), dict(rope=LLAMA3)],
    ids=str,
)
def test_logits_and_greedy_text_are_those_of_transformers_and_stay_so_through_an_export(
    family, options, text, tmp_path
):
    folder = saved(tmp_path / "model", family, **options)
    assert "shard" not in options or len([*(tmp_path / "model").glob("*.safetensors")]) > 2
    theirs, codec = reference(folder), AutoTokenizer.from_pretrained(folder)
    nf.train(NextLat, init_from=folder, freeze=True, data=text, out=str(tmp_path / "run"), **SHORT)
    shutil.rmtree(folder)
    shutil.move(tmp_path / "run", tmp_path / "moved")

    model = nf.load(NextLat, tmp_path / "moved")
    assert type(model.lm) is nf.Transformer
    same(model.lm(TOKENS), theirs(TOKENS).logits, 1e-4)
    prompt = codec("<|user|>def f(", return_tensors="pt").input_ids
    options = dict(max_new_tokens=60, do_sample=False, eos_token_id=None, suppress_tokens=[*range(len(codec), 320)])
    expected = theirs.generate(prompt, **options)[0, prompt.size(1) :].tolist()
    for draft in (0, 3):
        assert [token.id for token in nf.generate(model, "<|user|>def f(", 60, nf.Sampler(0), draft)] == expected

    nf.main(NextLat, ["export", str(tmp_path / "moved"), str(tmp_path / "back")])
    back = reference(tmp_path / "back")
    assert type(back) is type(theirs) and back.config.max_position_embeddings == 256
    same(back(TOKENS).logits, theirs(TOKENS).logits, 1e-6)
    assert AutoTokenizer.from_pretrained(tmp_path / "back")(TEXTS).input_ids == codec(TEXTS).input_ids


@pytest.mark.parametrize(
    ("stored", "stated"), [("float32", "bfloat16"), ("bfloat16", "float16"), ("float16", "bfloat16")]
)
def test_an_export_has_the_dtype_of_the_stored_weights_whatever_the_config_says(stored, stated, text, tmp_path):
    folder = tmp_path / "model"
    saved(folder, dtype=getattr(torch, stored))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": stated}))
    original, flags = load_file(folder / "model.safetensors"), dict(SHORT, freeze=True, data=text)
    run = nf.train(NextLat, init_from=str(folder), out=tmp_path / "run", **flags).cfg.out
    child = nf.train(NextLat, init_from=run, out=tmp_path / "child", stop_at=1, **flags).cfg.out
    nf.train(NextLat, out=child, resume=True)
    for i, source in enumerate([str(folder), run, child]):
        nf.main(NextLat, ["export", source, str(tmp_path / str(i))])
        torch.testing.assert_close(load_file(tmp_path / f"{i}/model.safetensors"), original, rtol=0, atol=0)


def test_decoding_is_timed_in_transformers_too_and_stops_where_ours_does(llama, tmp_path):
    model, settings = nf.load(NTP, llama), [Setting(0.0, draft) for draft in (0, *PEERS)]
    first = [token.id for token in nf.generate(model, [5, 6], 9, nf.Sampler(0))]
    end, folder = first[-1], shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    model.cfg.tokenizer = str(folder)
    found = timed(model, [[5, 6]], settings, whole=False)
    assert [tokens for _, tokens, _ in found.values()] == [first.index(end) + 1] * 3


@every_objective
def test_every_objective_begins_as_the_pretrained_function_and_then_moves(cls, llama, text, tmp_path):
    used = {"NTP": ["lr"], "BlockDrafter": ["added_lr"], "NextLat": ["lr", "latent_lr"], "HiLP": ["lr", "latent_lr"]}
    rates = dict.fromkeys(used.get(cls.__name__, ["lr", "added_lr"]), 1e-12)
    expected = reference(llama)(TOKENS).logits
    model = nf.train(cls, init_from=llama, data=text, out=str(tmp_path / "still"), **SHORT | rates)
    same(model.lm(TOKENS), expected, 1e-4)
    if not model.cfg.freeze:
        model = nf.train(cls, init_from=llama, data=text, out=str(tmp_path / "run"), **SHORT)
        moved = (model.lm.embed.weight - reference(llama).model.embed_tokens.weight).abs().max()
        assert 0 < moved < 1e-4  # a fine-tuning rate


def test_an_untied_models_embeddings_learn_at_the_backbones_rate(text, tmp_path):
    folder = saved(tmp_path / "model", tied=False)
    model = nf.train(NTP, init_from=folder, data=text, out=str(tmp_path / "run"), **SHORT | dict(steps=1, lr=1e-3))
    moved = (model.lm.embed.weight - reference(folder).model.embed_tokens.weight).abs().max().item()
    assert moved == pytest.approx(1e-3, rel=0.01)  # Adam's first step


def test_our_own_export_starts_a_run_on_the_shards_that_it_was_trained_on(text, tmp_path):
    data.main([text, "--out", str(tmp_path / "shards"), "--tokenizer", "bytes"])
    flags = dict(SHORT, data=str(tmp_path / "shards"))
    first = nf.train(NTP, out=str(tmp_path / "first"), layers=2, width=16, **flags)
    nf.main(NTP, ["export", first.cfg.out, str(tmp_path / "exported")])
    second = nf.train(HiLP, init_from=str(tmp_path / "exported"), freeze=True, out=str(tmp_path / "second"), **flags)
    same(second.lm(TOKENS[:, :16] % 257), first.lm(TOKENS[:, :16] % 257), 1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen2"}, "is a qwen2 model"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 32.0}}, "low_freq_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "linear"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, "factor": 2.0}}, "yarn"),
        ({"rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"num_hidden_layers": 3}, "lacks weights"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"intermediate_size": 48}, "shape"),
        ({"hidden_size": "32 channels"}, "hidden_size"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(48)}, "q_proj.bias"),
        ({"model.norm.weight": torch.zeros(32, dtype=torch.int8)}, "quantised"),
        ({"model.norm.weight": torch.zeros(32, dtype=torch.float8_e4m3fn)}, "quantised"),
        ({"lm_head.weight": torch.zeros(320, 32)}, "stores a different one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_would_compute_differently_is_refused(change, cause, llama, text, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    if isinstance(next(iter(change.values())), torch.Tensor):
        save_file(load_file(f"{llama}/model.safetensors") | change, folder / "model.safetensors")
    else:
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    assert cause in refusal(NTP, "--init-from", folder, "--data", text, "--seq-len", 16, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_truncated_or_missing_file_is_named(file, llama, text, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    words = ["--init-from", folder, "--data", text, "--seq-len", 16, "--out", tmp_path / "run"]
    (folder / file).write_bytes((folder / file).read_bytes()[:-20])
    assert file in refusal(NTP, *words)
    (folder / file).unlink()
    assert file in refusal(NTP, *words)


def test_a_model_with_no_tokenizer_takes_the_one_that_is_named(text, tmp_path):
    folder = saved(tmp_path / "model", tokenizer=None)
    model = nf.train(
        NextLat, init_from=folder, freeze=True, tokenizer="bytes", data=text, out=tmp_path / "run", **SHORT
    )
    same(model.lm(TOKENS), reference(folder)(TOKENS).logits, 1e-4)


def test_another_tokenizer_or_size_is_refused(llama, text, tmp_path):
    words = ["--init-from", llama, "--data", text, "--seq-len", 16, "--out", tmp_path / "run"]
    assert "leave --tokenizer out" in refusal(NTP, *words, "--tokenizer", "bytes")
    assert "leave --size out" in refusal(NTP, *words, "--size", "small")
    assert "must be one of" in refusal(NTP, "--size", "pretrained", "--out", tmp_path / "run")


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_downloaded", lambda *_: pytest.fail("asked the Hub"))
    (tmp_path / "models").mkdir()
    for name in ("runs/ntp-9", "models/lama", "./a/b", "a/b/c", "lama", "old/best.pt"):
        assert "config.json" in refusal(NTP, "--init-from", name)


@pytest.mark.parametrize(("code", "advice"), [("GatedRepo", "accept its licence"), ("RepoNotFound", "its spelling")])
def test_a_gated_or_mistyped_name_gets_its_way_out(code, advice):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        env = os.environ | local | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run([sys.executable, ROOT / "ntp.py", "sample", "some/model"], env=env, capture_output=True)
        server.shutdown()
    assert advice in done.stderr.decode() and b"Traceback" not in done.stderr


@pytest.mark.parametrize("kind", ["bytes", "llama2"])
def test_the_models_tokenizer_serves_data_and_shards_keep_it(kind, tmp_path):
    theirs = tokenizer_like(kind)
    theirs.save_pretrained(tmp_path / "model")
    ours, space = nf.Tokenizer(str(tmp_path / "model")), " " * (kind == "llama2")
    for text in TEXTS:
        assert ours.start + ours.encode(text).tolist() == theirs(text).input_ids
        assert ours.decode(ours.encode(text)) == space + text.removeprefix(space)
    assert ours.eot == 1 and {1, 2} <= set(ours.encode("a </s> <|user|>"))

    documents = [f"def f{i}(x): return {i}" for i in range(60)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    direct = open_corpus(tmp_path / "a.jsonl", ours.name)
    data.main([str(tmp_path / "a.jsonl"), "--out", str(tmp_path / "shards"), "--tokenizer", ours.name])
    shutil.rmtree(tmp_path / "model")
    corpus = open_corpus(tmp_path / "shards")
    assert corpus.fingerprint == direct.fingerprint
    expected = [*theirs(documents[0]).input_ids, 1, *theirs(documents[2]).input_ids]
    assert corpus.train.read(0, len(expected)).tolist() == expected


def test_the_same_command_resumes_a_frozen_run_bit_for_bit(llama, text, tmp_path):
    flags = dict(
        SHORT, init_from=llama, tokenizer=llama, freeze=True, data=text, steps=30, batch_size=16, draft_vocab=20
    )
    whole = nf.train(NextLat, out=str(tmp_path / "whole"), **flags)
    nf.train(NextLat, out=str(tmp_path / "parts"), stop_at=17, **flags)
    same(nf.train(NextLat, out=str(tmp_path / "parts"), resume=True, **flags).state_dict(), whole.state_dict(), 0)


def test_a_run_that_starts_from_a_frozen_one_fine_tunes_gently(llama, text, tmp_path):
    frozen = nf.train(NextLat, init_from=llama, freeze=True, data=text, out=str(tmp_path / "frozen"), **SHORT)
    direct = nf.train(NextLat, init_from=llama, data=text, out=str(tmp_path / "direct"), **SHORT)
    child = nf.train(NextLat, init_from=frozen.cfg.out, out=str(tmp_path / "child"), **SHORT)
    for name in ("lr", "optimizer", "freeze", *NextLat.config_class().own_flags()):
        if name not in ("combine", "multiplier"):
            assert getattr(child.cfg, name) == getattr(direct.cfg, name), name
    same(child.dynamics.state_dict(), frozen.dynamics.state_dict(), 0.005)


@pytest.mark.parametrize("script", ["hilp", "ncp"])
def test_sample_eval_and_inspect_open_the_run_and_the_model_itself(script, llama, text, tmp_path, capsys):
    cls, losses = OBJECTIVES[script], []
    run = nf.train(cls, init_from=llama, freeze=True, data=text, out=tmp_path / "run", **SHORT).cfg.out
    for source in (run, llama):
        capsys.readouterr()
        nf.main(cls, ["eval", source, "--data", text, "--split", "val", "--prompts", "1", "--json"])
        losses.append(json.loads(capsys.readouterr().out)["val_loss"])
        nf.main(cls, ["inspect", source, "--text", "def f1(x): return x"])
        assert "return" in capsys.readouterr().out  # one token
        nf.main(cls, ["sample", source, "--prompt", "def f", "--tokens", "5"])
        assert capsys.readouterr().out.startswith("def f")
    assert losses[0] == pytest.approx(losses[1], abs=0.5) and RunFolder(run).describe()["flags"]["pretrained"]


def test_fsp_trains_its_teacher_with_the_models_tokenizer(llama, text, tmp_path):
    model = nf.train(OBJECTIVES["fsp"], init_from=llama, summary="revlm", data=text, out=tmp_path, **SHORT)
    assert nf.progress(tmp_path / "teacher")["step"] == 3 and model.teacher.cfg.vocab_size == 320


@pytest.mark.parametrize("kind", ["bytes", "llama2"])
def test_pairs_are_learned_to_an_exact_match_with_the_models_tokenizer(kind, tmp_path):
    folder, pairs = saved(tmp_path / "model", tokenizer=kind), tmp_path / "pairs.jsonl"
    pairs.write_text("".join(json.dumps({"q": f"<|user|>f{i}", "a": "return x"}) + "\n" for i in range(99)))
    flags = dict(data=pairs, prompt_field="q", answer_field="a", steps=80, lr=1e-2, batch_size=8, out=tmp_path / "run")
    nf.train(NTP, init_from=folder, **flags)
    assert RunFolder(tmp_path / "run").lines()[-1]["accuracy"] == 1


def test_ncp_refuses_the_residuals_that_cannot_start_as_the_identity(llama):
    assert "attnres" in refusal(OBJECTIVES["ncp_ablations"], "--init-from", llama, "--residuals", "attnres")


@pytest.mark.slow
def test_smollm2_is_transformers_own():
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    fetch = (
        f"from huggingface_hub import snapshot_download as s; s({SMOLLM!r}, allow_patterns=['*.json', '*.safetensors'])"
    )
    if subprocess.run([sys.executable, "-c", fetch], env=online, capture_output=True).returncode:
        pytest.skip(f"{SMOLLM} cannot be downloaded")
    model, theirs, codec = nf.load(NTP, SMOLLM), reference(SMOLLM), AutoTokenizer.from_pretrained(SMOLLM)
    source = (ROOT / "ntp.py").read_text()[:1500] + "".join(TEXTS)
    ids = codec(source, return_tensors="pt").input_ids
    assert nf.Tokenizer(SMOLLM).encode(source).tolist() == ids[0].tolist()
    with torch.no_grad():
        assert (model.lm(ids) - theirs(ids).logits).abs().max() < 1e-3
    prompt = codec("def fibonacci(", return_tensors="pt").input_ids
    expected = theirs.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.size(1) :].tolist()
    assert [token.id for token in nf.generate(model, "def fibonacci(", 32, nf.Sampler(0))] == expected
    assert "return" in codec.decode(expected)
