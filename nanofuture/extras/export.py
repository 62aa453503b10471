"""A run's `lm` and tokenizer, as a Qwen3 or Llama model that transformers loads with no custom code."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from nanofuture import Config, Objective, Transformer, UserError
from nanofuture.base.arguments import Parser
from nanofuture.base.console import need, notice
from nanofuture.base.disk import is_empty
from nanofuture.data.tokenizer import PAD, PAD_BYTE, Tokenizer
from nanofuture.extras.pretrained import FAMILIES, renamed, settings_of
from nanofuture.infer.decode import context_length
from nanofuture.infer.prompts import reads_whole_prompts
from nanofuture.training.loading import load

# End-of-text has another spelling here, so that a literal <|endoftext|> stays text, as it did in training.
EOS = "<|end_of_text|>"
TOLERANCE = 1e-4  # of the logits' size; rounding gave 3e-7 on the default run
DTYPES = ("float32", "bfloat16", "float16")


def export(model: Objective, folder: Path, dtype: str | None = None) -> None:
    cfg, folder = model.cfg, Path(folder)
    if type(model.lm) is not Transformer:
        raise UserError(f"{type(model).__name__} keeps layers that Qwen3 lacks; use sample and eval --tasks")
    if cfg.qk_norm not in FAMILIES.values():
        raise UserError("Qwen3 and Llama have no such norm of queries and keys; export --qk-norm head or none")
    if Tokenizer(cfg.tokenizer).words:
        raise UserError("a task's own vocabulary cannot be exported; use sample and eval")
    cfg.require(is_empty(folder), f"{folder} is not an empty folder; choose another")
    need("pretrained", "transformers")
    # It is written and checked in a scratch folder on the same disk; the folder itself may be a mount.
    with TemporaryDirectory(dir=next(path for path in (folder, *folder.absolute().parents) if path.exists())) as name:
        scratch = Path(name)
        _write(model, scratch, "float32")
        _check(model, scratch)  # before any rounding, which could hide an altered backbone
        if (dtype := dtype or cfg.source_dtype) != "float32":
            _write(model, scratch, dtype)
        folder.mkdir(parents=True, exist_ok=True)
        for file in sorted(scratch.iterdir(), key=lambda file: file.name == "config.json"):  # nothing loads without it
            file.replace(folder / file.name)


def _special_ids(tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, Any]:
    """For one of a model's configs. Its start and padding tokens stay, and it lists every token that ends a sample."""
    auto, ends = tokenizer.model.auto, [tokenizer.eot, *sorted(tokenizer.ends - {tokenizer.eot})]
    ids = {name: settings.get(name, getattr(auto, name)) for name in ("bos_token_id", "pad_token_id")}
    ids = {name: i if i is None or 0 <= i < tokenizer.size else None for name, i in ids.items()}
    return ids | {"eos_token_id": ends if ends[1:] else ends[0]}


def _write(model: Objective, folder: Path, dtype: str) -> None:
    cfg, tokenizer = model.cfg, Tokenizer(model.cfg.tokenizer)
    source = tokenizer.model
    ids = {"bos_token_id": tokenizer.eot, "eos_token_id": tokenizer.eot}
    ids = _special_ids(tokenizer, source.config) if source else ids
    theirs = as_transformers(model, **ids)
    if source:
        source.save(folder)
        generation = source.generation | _special_ids(tokenizer, source.config | source.generation)
    else:
        pad = _write_our_tokenizer(tokenizer, cfg, folder)
        # transformers 4 takes a limit of 20 for none. 21 also fits the context, since the last token is not read.
        generation = ids | {"pad_token_id": pad, "max_length": 21 if context_length(cfg) == 20 else context_length(cfg)}
    theirs.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=2**62)  # one file
    generation |= {"suppress_tokens": tokenizer.unusable(cfg.vocab_size) or None, "_from_model_config": False}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    config = json.loads((folder / "config.json").read_text()) | {"rope_theta": cfg.rope_base}  # for transformers 4
    config |= {"rope_scaling": config["rope_parameters"]} if cfg.rope_scaling else {}
    config |= {"whole_prompts": True} if reads_whole_prompts(cfg) else {}  # for our own `sample`
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for file in folder.iterdir():
        with suppress(OSError):  # not every mounted disk has modes
            shutil.copymode(folder / "config.json", file)  # safetensors ignores the umask


def _write_our_tokenizer(tokenizer: Tokenizer, cfg: Config, folder: Path) -> int:
    """Returns the id that it pads with."""
    import tokenizers
    from tokenizers import pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()  # byte-level BPE writes each byte as one printable character
    ids = {text.decode("latin-1").translate(letters): i for i, text in sorted(tokenizer.vocabulary.items())}
    pad = ids.pop(letters[PAD_BYTE[0]])  # padding with end-of-text would hide that token from a fine-tuning loss
    # tiktoken joins whichever neighbours make the token of lowest id, so every way to halve a token is a merge.
    halves = ((token[:cut], token[cut:]) for token in ids for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    # Every embedding gets a token, so that len(tokenizer) counts them and a user's new token gets a new id.
    # No text is encoded as these, since `letters` spells a space otherwise.
    ids |= {f"<|unused {i}|>": i for i in tokenizer.unusable(cfg.vocab_size)} | {EOS: tokenizer.eot, PAD.decode(): pad}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=True))
    # Oniguruma reads {1,3}+ as a repeat, not as possessive, and $ as the end of any line.
    pattern = tokenizer.encoding._pat_str if tokenizer.encoding else r"[\s\S]"
    pattern = pattern.replace("{1,3}+", "{1,3}").replace("$", r"\z")
    backend.pre_tokenizer = pre_tokenizers.Sequence([
        pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ])  # fmt: skip
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([EOS, PAD.decode()])
    backend.save(str(folder / "tokenizer.json"))
    # Written here, since transformers 5 would use names that transformers 4 does not know.
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": EOS,
        "eos_token": EOS,
        "pad_token": PAD.decode(),
        "padding_side": "left",  # `generate` goes on from the last position of each sequence in a batch
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "model_max_length": context_length(cfg),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return pad


@torch.no_grad()
def _check(model: Objective, folder: Path) -> None:
    """Load what was written, and compare its logits with ours across a full context."""
    from transformers import AutoModelForCausalLM

    cfg, lm, device = model.cfg, model.language_model(), model.device
    theirs = AutoModelForCausalLM.from_pretrained(folder).to(device)
    tokens = torch.randint(cfg.vocab_size, (1, cfg.seq_len), generator=torch.Generator().manual_seed(0)).to(device)
    tokens[0, cfg.seq_len // 2] = Tokenizer(cfg.tokenizer).eot  # a script may treat documents apart
    spread = torch.linspace(0, cfg.seq_len - 1, min(cfg.seq_len, 64)).long().to(device)
    pairs = [
        (lm.head(lm.states(tokens)[lm.reads][:, spread]), theirs(tokens, logits_to_keep=spread, use_cache=False)),
        (lm(tokens[:, :64]), theirs(tokens[:, :64], use_cache=False)),
    ]
    for ours, output in pairs:
        if not (difference := ours - output.logits).norm() <= TOLERANCE * ours.norm():
            raise _altered(model, f"the exported logits differ from its own by up to {difference.abs().max():.2g}")


def _altered(model: Objective, evidence: str) -> UserError:
    return UserError(
        f"{type(model).__name__} alters the backbone in a way that transformers cannot hold: {evidence}; nothing was "
        "exported, but sample and eval --tasks still work"
    )


def transformers_like(cfg: Config, **options: Any) -> Any:
    """An untrained Qwen3 of this shape, or with --qk-norm none a Llama. Only `options` give it special tokens."""
    need("pretrained", "transformers")
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = settings_of(cfg) | {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": None} | options
    family = "llama" if cfg.qk_norm == FAMILIES["llama"] else "qwen3"
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))


def as_transformers(model: Objective, **options: Any) -> Any:
    """The same, with the weights of `model.lm`."""
    theirs = transformers_like(model.cfg, tie_word_embeddings=model.lm.head.weight is model.lm.embed.weight, **options)
    try:
        theirs.load_state_dict(renamed(model.cfg, model.lm.state_dict()))
    except RuntimeError as error:
        raise _altered(model, f"its weights do not fit ({str(error).strip():.200})") from error
    return theirs


def export_command(cls: type[Objective], parser: Parser, argv: list[str]) -> None:
    """Write the inference model and its tokenizer for Hugging Face transformers."""
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--dtype", choices=DTYPES, help="unset: that of the pretrained model, or else float32")
    args = parser.parse_args(argv)
    export(load(cls, args.run, args.allow_changed_code), args.folder, args.dtype)
    notice(f"wrote {args.folder}; load it with AutoModelForCausalLM and AutoTokenizer")
