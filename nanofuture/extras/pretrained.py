"""Llama and Qwen3 models are our `Transformer` under other names. These tables serve --init-from and `export`."""

from typing import Any

import torch
from torch import Tensor

from nanofuture import Config, UserError
from nanofuture.base.console import listed
from nanofuture.extras.hub import TOKENIZER_FILES, fetched, reading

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
ROPE_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")  # Llama 3.1's
# With any other value, the model would compute something that ours does not.
ONLY = {
    "hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False,
    "partial_rotary_factor": 1.0, "quantization_config": None, "auto_map": None,
}  # fmt: skip


def flags_of(name: str) -> dict[str, Any]:
    """The flags that make our `Transformer` this model. No weights are downloaded for one that is refused here."""
    path = fetched(name, ("config.json",)) / "config.json"
    Config.require(path.is_file(), f"{name} has no config.json")
    with reading(path):
        from transformers import AutoConfig, PreTrainedConfig

        family = PreTrainedConfig.get_config_dict(path.parent)[0].get("model_type")
    Config.require(family in FAMILIES, f"{name} is a {family} model; only Llama and Qwen3 fit our Transformer")
    with reading(path):
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False).to_dict()
    config |= config["rope_parameters"]
    scaled = config["rope_type"] == "llama3"
    for setting, value in (ONLY | {"rope_type": "llama3" if scaled else "default"}).items():
        if config.get(setting) not in (None, value):
            raise UserError(f"{name} has {setting} = {config[setting]!r:.80}, which our Transformer does not compute")
    flags = {ours: config[theirs] for ours, theirs in SETTINGS.items()}
    flags["rope_base"] = config["rope_theta"]
    flags["rope_scaling"] = tuple(float(config[setting]) for setting in ROPE_SCALING) if scaled else None
    flags |= {"qk_norm": FAMILIES[family], "tokenizer": name, "whole_prompts": bool(config.get("whole_prompts"))}
    return flags | {"pretrained": True, "size": None, "embed_lr_scale": 1.0}  # its embeddings are as small as a matrix


def has_tokenizer(name: str) -> bool:
    return (fetched(name, TOKENIZER_FILES) / "tokenizer.json").is_file()


def settings_of(cfg: Config) -> dict[str, Any]:
    """The other way round: config.json's settings for a model of these flags."""
    settings = {theirs: getattr(cfg, ours) for ours, theirs in SETTINGS.items()}
    head_dim, context = cfg.head_dim or cfg.width // cfg.heads, max(cfg.seq_len, cfg.max_context)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": cfg.rope_base}
    if cfg.rope_scaling:
        rope |= dict(zip(ROPE_SCALING, [*cfg.rope_scaling[:3], int(cfg.rope_scaling[3])]), rope_type="llama3")
    return settings | {"head_dim": head_dim, "max_position_embeddings": context, "rope_parameters": rope}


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
    """Fill in `weights`, which are those of an `lm`, and note in `cfg` the dtype that they were stored in."""
    folder = fetched(name, ("config.json", "model*.safetensors", "model.safetensors.index.json"))
    safe = any(folder.glob("model*.safetensors"))
    Config.require(safe, f"{name} has no model.safetensors; other formats can run code, and are not read")
    with reading(f"the model.safetensors of {name}"):
        from safetensors import safe_open
        from transformers import AutoModelForCausalLM

        files = [safe_open(path, "pt") for path in folder.glob("model*.safetensors")]
        dtypes = {file.get_slice(key).get_dtype() for file in files for key in file.keys()}  # noqa: SIM118
        exact = "bfloat16" if dtypes == {"BF16"} else "float16" if dtypes == {"F16"} else "float32"
        cfg.source_dtype = exact  # config.json may name one that would round
        options = dict(use_safetensors=True, trust_remote_code=False, ignore_mismatched_sizes=True)
        model, found = AutoModelForCausalLM.from_pretrained(folder, dtype=exact, output_loading_info=True, **options)
    if quantised := dtypes - {"F64", "F32", "F16", "BF16"}:  # which transformers takes for plain numbers
        raise UserError(f"{name} has quantised weights ({listed(quantised)}); use the model's original")
    ours, theirs = renamed(cfg, weights), model.state_dict()
    misfits = {key for key, *_ in found["mismatched_keys"]} | {*found["unexpected_keys"]}
    misfits |= {key for key in theirs if key not in ours or ours[key].shape != theirs[key].shape}
    if misfits:
        raise UserError(f"{name} has weights that our model lacks, or has in another shape ({listed(sorted(misfits))})")
    if lacking := {*found["missing_keys"], *ours.keys() - theirs.keys()}:
        raise UserError(f"{name} lacks weights that this script's model needs ({listed(sorted(lacking))})")
    if cfg.tie and not torch.equal(theirs["lm_head.weight"], theirs["model.embed_tokens.weight"]):
        raise UserError(f"{name} says that its head is tied to its embeddings, but stores a different one")
    for key, weight in ours.items():
        weight.copy_(theirs[key])
