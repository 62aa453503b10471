"""The sizes, and the flags that every script has. Each field of a script's `Config` becomes a command-line flag.

A flag's value is settled in this order, and a later one wins:

    1. the default, here or in the script
    2. the size                          `Config(size="1b")` applies it
    3. the task, --init-from, --freeze   the trainer adds these, in training/settings.py
    4. what the user typed

A default that depends on other flags is left as None, and `__post_init__` computes it from their final values.
"""

import inspect
import math
from dataclasses import Field, dataclass, fields
from typing import Any, Literal, Self, get_type_hints

from nanofuture.flags import UserError, check_declarations, check_value, flag

# How a model starts and learns. Config's defaults are tuned for short runs; the GPU sizes and the tasks keep this.
CLASSIC: dict[str, Any] = dict(tie=True, zero_init=False, split_qkv=False, muon_momentum=0.95)
_GPU: dict[str, Any] = dict(
    CLASSIC, optimizer="adamw", warmup=0.01, decay=0.6, eval_tokens=2**22, eval_every=1000, save_every=1000
)
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {},  # the defaults below
    "small": dict(
        layers=6, width=384, ffn=1024, heads=6, kv_heads=2, seq_len=512,
        batch_size=16, micro_batch=8, steps=1000, lr=5e-3, eval_every=250, eval_tokens=2**18, save_every=100,
    ),
    "124m": dict(
        _GPU, layers=12, width=768, ffn=2048, heads=12, kv_heads=12, seq_len=1024, vocab_size=50304,
        batch_size=512, micro_batch=32, steps=19_073, lr=1.5e-3,  # 10B tokens
    ),
    "350m": dict(
        _GPU, layers=24, width=1024, ffn=2688, heads=16, kv_heads=16, seq_len=1024, vocab_size=50304,
        batch_size=512, micro_batch=16, steps=57_220, lr=9e-4,  # 30B tokens
    ),
    "1b": dict(
        _GPU, layers=24, width=1536, ffn=6656, heads=16, kv_heads=8, seq_len=8192, vocab_size=100_352,
        batch_size=64, micro_batch=2, steps=190_735, lr=4e-4,  # 100B tokens
    ),
}  # fmt: skip
GPU_SIZES = ("124m", "350m", "1b")
MUON, FROZEN = {"optimizer": ["muon"]}, {"freeze": [True]}  # what some flags need


@dataclass(kw_only=True)
class Config:
    # The run.
    size: Literal["tiny", "small", "124m", "350m", "1b"] | None = flag("tiny", "the shape, batch and schedule")
    out: str | None = flag(None, "the run's folder; unset: a fresh one under runs/")
    seed: int = flag(0, "for the weights and the order of the data", most=2**63 - 1)
    seed_each_step: bool = flag(True, hidden=True, before=False)  # so that torch's noise, such as dropout, resumes
    resume: bool = flag(False, "continue the run in --out, or else this script's latest under runs/")
    stop_at: int | None = flag(None, "save and exit at this step, keeping the schedule of --steps", least=1)
    branch: str | None = flag(None, "continue from this checkpoint in a new folder, with another schedule or weights")
    allow_changed_code: bool = flag(False, "--resume or --init-from a run whose model now computes something else")

    # The data.
    data: str = flag("stdlib", "stdlib (Python's source), text, token shards, TASK.py, star-D-L, siblings-K or a5-N")
    val_data: str | None = flag(None, "validate on this text or these shards; unset: on a part of --data")
    tokenizer: str | list[str] | None = flag(None, "bytes, a tiktoken name or a model; unset: bytes, or the shards'")
    encoding: str = flag("utf-8", "of the text files, such as cp1252 or utf-16")
    prompt_field: str | list[str] | None = flag(None, "with --answer-field: --data holds pairs; repeat to join fields")
    answer_field: str | list[str] | None = flag(None, "only this field is scored, and must be matched exactly")
    data_kind: Literal["text", "pairs", "chats", "task", "unconfirmed task"] | None = flag(None, hidden=True)
    data_rules: Literal[1, 2, 3, 4, 5] = flag(5, hidden=True)  # the version of the rules that read and split its data
    first_batch: int = flag(0, hidden=True)  # --init-from skips the batches that its run has seen

    # The model.
    layers: int = flag(4, "transformer blocks", least=1)
    width: int = flag(128, "D, the width of the residual stream", least=2)
    ffn: int = flag(384, "the width inside each SwiGLU", least=1)
    heads: int = flag(4, "query heads", least=1)
    kv_heads: int = flag(2, "key and value heads", least=1)
    head_dim: int | None = flag(None, "C, the channels in one attention head; unset: --width / --heads", least=2)
    seq_len: int = flag(128, "T, the context in tokens", least=2)
    max_context: int = flag(0, "the context when sampling, if that is longer than --seq-len")
    vocab_size: int = flag(257, "V; follows the data's tokenizer unless given", least=2)
    qk_norm: Literal["head", "layer", "none"] = flag("head", "normalise queries and keys per head, or across heads")
    norm_eps: float = flag(1e-6, "keeps RMSNorm from dividing by zero")
    rope_base: float = flag(10_000.0, "the larger, the more slowly RoPE's slowest channels turn", least=1)
    rope_scaling: tuple[float, ...] | None = flag(None, hidden=True)  # Llama 3.1's: see `rope_angles`
    tie: bool = flag(False, "one matrix embeds and predicts; otherwise the head is its own, and starts at zero")
    zero_init: bool = flag(True, "blocks start by changing nothing; otherwise their weights start as GPT-2's")

    # The optimizer.
    steps: int = flag(520, "optimizer steps", least=1)
    batch_size: int = flag(8, "sequences per optimizer step, over all ranks", least=1)
    optimizer: Literal["adamw", "muon"] = flag("muon", "with muon, embeddings and vectors stay on AdamW")
    lr: float = flag(1.3e-2, "peak learning rate")
    embed_lr_scale: float | None = flag(
        None, "embeddings learn at this multiple of --lr; unset: sqrt(D)", least=1e-9, needs={"tie": [False]}
    )
    added_lr: float | None = flag(None, "of what the objective adds, unless the script has a flag for it; unset: --lr")
    warmup: float = flag(0.03, "fraction of the steps over which the learning rate rises", most=1)
    warmup_from: float = flag(0.0, least=-math.inf, hidden=True)  # the warm-up's first step; extending a run moves it
    decay: float = flag(0.8, "fraction of the steps over which it falls to zero", most=1)
    weight_decay: float = flag(0.1, "on matrices and embeddings")
    clip: float = flag(1.0, "largest gradient norm; 0 for no limit")
    split_qkv: bool = flag(True, "Muon takes q's, k's and v's weights as separate matrices", needs=MUON)
    muon_momentum: float = flag(0.9, "how slowly Muon's running mean of the gradient forgets", most=1, needs=MUON)

    # Starting from a trained model.
    init_from: str | None = flag(None, "start from a run, or from a Llama or Qwen3 model's Hub name or folder")
    pretrained: bool = flag(False, hidden=True)  # the weights came from a Llama or Qwen3 model, which has no --size
    source_dtype: str = flag("float32", hidden=True)  # of that model's stored weights, and so of an export
    whole_prompts: bool = flag(False, hidden=True)  # they learned only what follows a prompt, so none is healed
    freeze: bool = flag(False, "train only what the objective adds to the backbone")
    draft_vocab: int = flag(4096, "train and draft over this many commonest tokens; 0 for all", needs=FROZEN)
    state_cache: float = flag(4.0, "the most GB of the backbone's states that are kept for reuse", needs=FROZEN)

    # The device and its memory.
    device: str | None = flag(None, "cuda, cuda:N, mps or cpu; unset: the first of these present")
    dtype: Literal["float32", "bfloat16", "float64"] | None = flag(None, "unset: bfloat16 for GPU sizes on CUDA")
    compile: bool | None = flag(None, "torch.compile; unset: on for GPU sizes on CUDA")
    micro_batch: int = flag(64, "sequences in one forward pass; unset: as many as fit", least=1)
    logit_chunk: int | None = flag(None, "positions whose logits exist at once; 0 builds them whole; unset: by device")
    recompute: bool | None = flag(None, "run each block again in the backward, to save memory; unset: if need be")

    # Logging and saving.
    log_every: int = flag(10, "steps between training lines in log.jsonl", least=1)
    eval_every: int = flag(260, "steps between validations; 0 for the last step only")
    eval_tokens: int = flag(2**16, "validation tokens scored during training, evenly spread; 0 for all")
    save_every: int = flag(200, "steps between checkpoints; 0 for the last step only")
    keep_every: int = flag(0, "steps between checkpoints that are kept, as RUN/checkpoint-STEP.pt; 0 for none")
    tensorboard: bool = flag(False, "write the log to RUN/tensorboard too")

    def __init_subclass__(cls) -> None:
        check_declarations(cls)

    def __new__(cls, *_: Any, **given: Any) -> Self:
        """Notes which flags were given, since `__post_init__` could not tell them from defaults."""
        cfg = super().__new__(cls)
        vars(cfg)["_given"] = set(given)
        return cfg

    def __post_init__(self) -> None:
        given = vars(self).pop("_given", set(vars(self)))
        if "size" not in given:  # a script that makes a size its default may still change parts of it
            given |= set(self.own_flags())
        for name, value in SIZES.get(str(self.size), {}).items():
            if name not in given:
                setattr(self, name, value)

        annotations = get_type_hints(type(self))
        for name, f in self.declared().items():
            check_value(f, annotations[name], getattr(self, name))
        self.require(self.width % (2 * self.heads) == 0, "--width must be a multiple of twice --heads")
        self.require(self.heads % self.kv_heads == 0, "--heads must be a multiple of --kv-heads")
        self.require((self.head_dim or 0) % 2 == 0, "--head-dim must be even: RoPE turns channels in pairs")
        self.require(bool(self.prompt_field) == bool(self.answer_field), "give --prompt-field and --answer-field both")

    @staticmethod
    def require(condition: object, message: str) -> None:
        if not condition:
            raise UserError(message)

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        for base in cls.__mro__:
            if issubclass(base, Config) and inspect.get_annotations(base) and "__dataclass_fields__" not in vars(base):
                raise UserError(f"class {base.__name__} needs @dataclass on the line above it")
        return {f.name: f for f in fields(cls)}

    @classmethod
    def own_flags(cls) -> list[str]:
        """The fields that a script's Config adds or declares again."""
        shared = Config.declared()
        return [name for name, f in cls.declared().items() if f is not shared.get(name)]

    # A script may override the rest.

    @classmethod
    def task_defaults(cls, task: Any, size: Any) -> dict[str, Any]:
        """What a script's own flags should default to on an nf.Task, such as --data star-2-4."""
        return {}

    @classmethod
    def pretrained_defaults(cls, frozen: bool) -> dict[str, Any]:
        """What a script's own flags should default to on a pretrained model, with or without --freeze."""
        return {}

    @classmethod
    def init_defaults(cls, script: str, flags: dict[str, Any]) -> dict[str, Any]:
        """What flags should default to under --init-from, given that run's. `script` is what `nf.build_lm` takes."""
        return {}

    @classmethod
    def stored_flags(cls, flags: dict[str, Any]) -> dict[str, Any]:
        """A stored run's flags as this script spells them now, for a script that has renamed or dropped one."""
        return flags
