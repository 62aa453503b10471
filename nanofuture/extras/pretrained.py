"""Llama and Qwen3 models are our `Transformer` under other names. These tables serve --init-from and `export`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanofuture.base.console import listed, need
from nanofuture.config import Config
from nanofuture.extras.hub import fetched, has_tokenizer, settings_in
from nanofuture.flags import UserError

FAMILIES = {"llama": "none", "qwen3": "head"}  # each one's --qk-norm
SETTINGS = {  # our flag, and its name in their config.json
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "ffn": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
    "rope_base": "rope_theta",
    "max_context": "max_position_embeddings",
    "tie": "tie_word_embeddings",
}
WEIGHTS = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
BLOCK_WEIGHTS = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.gate": ["mlp.gate_proj"],
    "mlp.up": ["mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}
# What transformers takes for a setting that config.json leaves out.
_UNSTATED = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False, "num_key_value_heads": None}
UNSTATED: dict[str, dict[str, Any]] = {
    "llama": _UNSTATED | {"head_dim": None, "max_position_embeddings": 2048},
    "qwen3": _UNSTATED | {"head_dim": 128, "max_position_embeddings": 32768, "num_key_value_heads": 32},
}
# With any other value, the model would compute something that ours does not.
ONLY = {
    "hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False,
    "rope_type": "default", "partial_rotary_factor": 1.0, "quantization_config": None, "auto_map": None,
}  # fmt: skip


def flags_of(name: str) -> dict[str, Any]:
    """The flags that make our `Transformer` this model. No weights are downloaded for one that is refused here."""
    path = fetched(name, ("config.json",)) / "config.json"
    Config.require(path.is_file(), f"{name} has no config.json")
    config = settings_in(path, path.read_bytes())
    family = str(config.get("model_type"))
    Config.require(family in FAMILIES, f"{name} is a {family} model; only Llama and Qwen3 fit our Transformer")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}  # as transformers 4 and 5 name them
    config = UNSTATED[family] | config | {"rope_type": rope.get("type")} | rope
    for setting, value in ONLY.items():
        if config.get(setting) not in (None, value):
            raise UserError(f"{name} has {setting} = {config[setting]!r:.80}, which our Transformer does not compute")
    if lacking := [theirs for theirs in SETTINGS.values() if theirs not in config]:
        raise UserError(f"{path} lacks {listed(lacking)}")
    flags = {ours: config[theirs] for ours, theirs in SETTINGS.items()}
    flags["kv_heads"] = flags["kv_heads"] or flags["heads"]
    flags |= {"qk_norm": FAMILIES[family], "tokenizer": name}
    return flags | {"pretrained": True, "size": None, "embed_lr_scale": 1.0}  # its embeddings are as small as a matrix


def facts(name: str) -> dict[str, Any]:
    """What else the trainer asks about a starting model."""
    return {"has_tokenizer": has_tokenizer(name)}


def settings_of(cfg: Config) -> dict[str, Any]:
    """The other way round: config.json's settings for a model of these flags."""
    settings = {theirs: getattr(cfg, ours) for ours, theirs in SETTINGS.items()}
    head_dim, context = cfg.head_dim or cfg.width // cfg.heads, max(cfg.seq_len, cfg.max_context)
    return settings | {"head_dim": head_dim, "max_position_embeddings": context}


def renamed(cfg: Config, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of an `lm` under their names. Each is a view of ours, so writing to it changes the model."""
    C = settings_of(cfg)["head_dim"]
    theirs = {}
    for name, weight in weights.items():
        ours = name.removesuffix(".weight")
        _, layer, part = [*ours.split(".", 2), "", ""][:3]
        if ours in WEIGHTS:
            theirs[f"{WEIGHTS[ours]}.weight"] = weight
        elif name.startswith("blocks.") and part in BLOCK_WEIGHTS:
            rows = [cfg.heads * C, cfg.kv_heads * C, cfg.kv_heads * C] if part == "attention.qkv" else [len(weight)]
            for piece_name, piece in zip(BLOCK_WEIGHTS[part], weight.split(rows)):
                theirs[f"model.layers.{layer}.{piece_name}.weight"] = piece
        else:
            theirs[name] = weight  # they have no place for it
    return theirs


@torch.no_grad()
def load_weights(name: str, cfg: Config, weights: dict[str, Tensor]) -> None:
    """Fill in `weights`, which are those of an `lm`, a tensor at a time."""
    need("pretrained", "safetensors")
    from safetensors import SafetensorError, safe_open

    waiting = renamed(cfg, weights)
    tied_head = waiting.pop("lm_head.weight") if cfg.tie else None
    for path in _weight_files(name):
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise UserError(f"{path} is truncated or damaged ({error}); copy it again") from error
        for key in sorted(file.keys(), reverse=True):  # the head last
            stored = file.get_tensor(key)
            if key.endswith("rotary_emb.inv_freq"):  # early files store it, though it follows from the settings
                continue
            if not stored.is_floating_point() or stored.element_size() < 2:
                raise UserError(f"{name} has quantised weights ({key} is {stored.dtype}); use the model's original")
            if key == "lm_head.weight" and cfg.tie:
                waiting[key] = stored  # compared below, once the embeddings are in
            elif key not in waiting or waiting[key].shape != stored.shape:
                raise UserError(
                    f"{name} has a weight {key} of shape {tuple(stored.shape)}, and our model has none such"
                )
            else:
                waiting.pop(key).copy_(stored)
    if tied_head is not None and not torch.equal(waiting.pop("lm_head.weight", tied_head).to(tied_head), tied_head):
        raise UserError(f"{name} says that its head is tied to its embeddings, but stores a different one")
    if waiting:
        raise UserError(f"{name} lacks weights that this script's model needs ({listed(waiting)})")


def _weight_files(name: str) -> list[Path]:
    folder = fetched(name, ("model*.safetensors", "model.safetensors.index.json"))
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    Config.require(index.is_file(), f"{name} has no model.safetensors; other formats can run code, and are not read")
    shards = settings_in(index, index.read_bytes()).get("weight_map", {}).values()
    return [folder / Path(shard).name for shard in sorted(set(shards))]
