"""From the flags that were typed to the run that they mean, with everything refused that should be."""

from dataclasses import asdict
from typing import Any

from nanofuture.config import GPU_SIZES, LOGISTICS, SHAPE, Config, spelled
from nanofuture.corpus import Corpus, open_corpus
from nanofuture.device import check_compiler, check_memory, machine_flags, pick_device, ranks
from nanofuture.errors import UserError, notice
from nanofuture.objective import Objective
from nanofuture.run import Run, progress

SMOKE_TEST = {"steps": 50, "batch_size": 16, "eval_tokens": 2**17}


def is_smoke_test(flags: dict[str, Any]) -> bool:
    return flags.get("size") in GPU_SIZES and flags.get("data", "stdlib") == "stdlib"


def plan(cls: type[Objective], typed: dict[str, Any]) -> tuple[Config, Corpus]:
    """Nothing is written or allocated here."""
    config = cls.config_class()
    if typed.get("resume") and not typed.get("out"):
        typed = typed | {"out": str(Run.latest(cls).folder)}
    stored = None
    if typed.get("out") and (run := Run(typed["out"])).occupied():
        if not typed.get("resume"):
            raise UserError(f"{run.folder} already holds a run; continue it with --resume, or choose another --out")
        stored = run.describe(cls)
        flags = _resumed(stored["flags"], typed)
    else:
        flags = _inherited(cls, typed["init_from"]) | typed if typed.get("init_from") else typed
        flags = SMOKE_TEST | flags if is_smoke_test(flags) else flags
    flags = flags | machine_flags(flags)
    cfg = config.sized(**flags)

    corpus = open_corpus(cfg.data, cfg.tokenizer)
    tokenizer = corpus.tokenizer
    if "vocab_size" not in flags:
        flags["vocab_size"] = max(tokenizer.padded_size, cfg.vocab_size * is_smoke_test(flags))
    cfg = config.sized(**flags | {"tokenizer": tokenizer.name})
    if stored:
        _check_same_run(stored, cfg, corpus)
    cfg.require(cfg.vocab_size >= tokenizer.size, f"--vocab-size must be at least {tokenizer.size}, the tokenizer's")
    cfg.require(cfg.batch_size >= ranks(), f"--batch-size must be at least the number of ranks, {ranks()}")
    corpus.batch(cfg, 0)
    check_compiler(cfg)
    check_memory(cls, cfg)
    return cfg, corpus


def _inherited(cls: type[Objective], folder: str) -> dict[str, Any]:
    """What --init-from takes over: the shape and, from a run of the same objective, that objective's flags."""
    source = Run(folder).describe()
    names = [*SHAPE, *(cls.config_class().own_flags() if source["objective"] == cls.__name__ else ())]
    return {name: value for name, value in source["flags"].items() if name in names}


def _resumed(stored: dict[str, Any], typed: dict[str, Any]) -> dict[str, Any]:
    """Stored flags stand unless typed again. A device that is gone is chosen afresh, with its precision."""
    flags = stored | {"stop_at": None}
    try:
        moved = pick_device(typed.get("device", stored["device"])).type != stored["device"].partition(":")[0]
    except UserError:
        moved = True
    return flags | ({"device": None, "dtype": None, "compile": None} if moved else {}) | typed


def _check_same_run(stored: dict[str, Any], cfg: Config, corpus: Corpus) -> None:
    before, now = stored["flags"], asdict(cfg)
    free = (*LOGISTICS, "data", "steps")
    changes = [f"{spelled(k)} was {v}, now {now[k]}" for k, v in before.items() if k not in free and v != now[k]]
    found = corpus.fingerprint()
    changes += [f"the data's {k} was {v}, now {found[k]}" for k, v in stored["data"].items() if v != found[k]][:1]
    if changes:
        raise UserError(f"cannot resume {cfg.out}: {'; '.join(changes)}; undo that, or start anew with --init-from")
    if cfg.steps != before["steps"]:
        done = progress(str(cfg.out))["step"] if Run(str(cfg.out)).checkpoint.exists() else 0
        cfg.require(cfg.steps > done, f"{cfg.out} is already at step {done}; --steps must be more than that")
        notice(f"--steps was {before['steps']}, now {cfg.steps}: the rate follows the new schedule from here")
