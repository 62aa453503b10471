"""The papers' claims, and the experiments that test them at laptop size. `python reproduce.py NAME` runs one."""

import functools
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import topics

import nanofuture as nf
from nanofuture.extras.lab.experiment import Against, Claim, Column, Curves, Experiment, Published
from nanofuture.extras.lab.trial import Trial
from nanofuture.infer.validation import validate
from nanofuture.training.scripts import objective_in
from nanofuture.training.settings import corpus_of

SIX = {"NTP": "ntp", "MTP": "mtp", "NextLat": "nextlat", "HiLP": "hilp", "FSP-BoW": "fsp", "NCP": "ncp"}
CODE, PROSE = "--data {code}", "--data {prose}"
NARROW = "--width 64 --ffn 192 --steps 500 --eval-every 0"
AS_TUNED = f"{NARROW} --lr 2.5e-2"  # the learning rate that `text` chooses for all six
SMALL = "--layers 2 --width 64 --ffn 192 --seq-len 64 --batch-size 16 --steps 300 --eval-every 0"  # as in the lessons
STAR_PAPERS = "--layers 12 --width 384 --ffn 1024 --heads 6 --kv-heads 6 --batch-size 512 --steps 20000"
ONE_AT_A_TIME = threading.Lock()  # runs are scored as they finish, each in its own thread
Measure = Callable[[Any], dict[str, float]]  # metrics, from a trained model


def score(key: str, form: str, data: str | None = None) -> Column:
    return form, lambda run, _: run.scores(data).get(key, math.nan)


def listed(losses: Callable[[Trial], list[float]], k: int) -> Column:
    """The k-th of them, if a run has so many."""
    return ".3f", lambda run, _: dict(enumerate(losses(run), 1)).get(k, math.nan)


@functools.cache
def _measured(measure: Measure, script: Path, folder: Path) -> dict[str, float]:
    with ONE_AT_A_TIME:
        return measure(nf.load(objective_in(script), folder))


def measured(measure: Measure, run: Trial, key: str) -> float:
    return math.nan if run.diverged() else _measured(measure, run.script, run.run.folder).get(key, math.nan)


def own(measure: Measure, key: str, form: str) -> Column:
    return form, lambda run, _: measured(measure, run, key)


def swapped_concepts(model: Any) -> dict[str, float]:
    """How far NCP's validation loss rises when all that its decoder reads from the concept module is replaced."""

    def loss(change: Callable[[Any], Any]) -> float:
        model.lm.quantiser.register_forward_hook(lambda _, __, c_hat: change(c_hat))
        for link in model.lm.decoder_links[1:]:  # its second CRC reads that module's blocks
            link.crcs[1].register_forward_pre_hook(lambda _, x: (x[0], [change(v) for v in x[1]]))
        return validate(model, corpus_of(model.cfg), model.cfg.eval_tokens)["val_loss"]

    as_trained = loss(lambda v: v)  # the hooks stay on the model, so this comes first, and the zeros last
    return {SWAPPED: loss(lambda v: v.roll(len(v) // 2, 0)) - as_trained, ZEROED: loss(lambda v: 0 * v) - as_trained}


def rolled_out(script: str, scores: dict[str, Any], key: str) -> list[tuple[int, float]]:
    """MTP has none: its heads read no tokens, so they cannot be compared with a rollout that reads the true ones."""
    return [] if script == "mtp" else [*enumerate(scores.get(key, []), 1)]


def by_position(key: str) -> Callable[[Trial], list[tuple[int, float]]]:
    return lambda run: [*enumerate(run.scores("a5-12")[f"{key}_by_position"], 1)]


def coherent_at(run: Trial) -> float:
    """The step at which each of K components is right 3 times in 4, so that all K compare."""
    K = int(run.run.describe()["flags"]["data"].partition("-")[2])
    return run.reaches("accuracy", 0.75**K)


def concept_rows(compute_matched: int, parameter_matched: int) -> dict[str, str]:
    ncp, ablated = "ncp --revive-weight 0", "ncp_ablations --revive-weight 0"  # with the report's exact loss
    return {
        "NTP": "ntp",
        "NTP, compute-matched": f"ntp --layers {compute_matched}",
        "NTP, parameter-matched": f"ntp --layers {parameter_matched}",
        "NTP, per-layer QK norm": "ntp --qk-norm layer",
        "concept module": f"{ncp} --alpha 0 --residuals none",
        "concept module, grafted": f"{ncp} --alpha 0 --residuals none --graft",
        "NCP without its loss": f"{ncp} --alpha 0",
        "NCP": ncp,
        "NCP, Block AttnRes": f"{ablated} --residuals attnres",
        "NCP, half the tokens": f"{ncp} --steps {{half}}",
        "MTP-3": "mtp --future-tokens 3",
        "NCP + MTP-3": f"{ablated} --future-tokens 3",
        "NCP + MTP-3 + gate": f"{ablated} --future-tokens 3 --concept-gate",
    }


BITS: dict[str, Column] = {
    "bits per byte": (".3f", lambda run, _: run.last("val_bpb")),
    "% over the baseline": ("+.1f", lambda run, base: 100 * (run.last("val_bpb") / base.last("val_bpb") - 1)),
}
STEP_MS: dict[str, Column] = {"ms/step": (".0f", lambda run, _: run.step_ms())}
SOLVED: dict[str, Column] = {
    "accuracy": (".1%", lambda run, _: run.last("accuracy")),
    "steps to 95%": (".0f", lambda run, _: run.reaches("accuracy", 0.95)),
}
ACCURACY = Curves("step", "accuracy", {"": lambda run: run.curve("accuracy")}, by_method=True)
TRACKING: dict[str, Column] = {  # whole sequences right
    "transformer, 4 elements": (".1%", lambda run, _: run.last("accuracy")),
    "transformer, 8 elements": (".1%", lambda run, _: run.last("accuracy_long")),
    "dynamics, 8 elements": (".1%", lambda run, _: run.last("dynamics_accuracy_long")),
    "dynamics, 24 elements": score("dynamics_accuracy_long", ".1%", "a5-12"),
}
BY_POSITION = Curves(
    "position (training has 4)",
    "accuracy",
    {"transformer": by_position("accuracy"), "dynamics alone": by_position("dynamics_accuracy")},
    by_method=True,
)
BPB, ACCEPTED, MATCH = "bits per byte", "acceptance length, sampled", "match, own drafts"
SAMPLED = score("accepted_per_step_sampled", ".2f")
FIGURE_3 = {"future cross-entropy, nats": "rollout_ce", "excess cross-entropy, nats": "excess_ce"}

# fmt: off
DRAFTING = {"accepted_per_step_sampled": ("Avg Acc. Tok.", ".2f"), "own_avg_match": ("Avg match", ".3f")}
DRAFTING |= {f"match_{K}": (f"K={K}", ".3f") for K in range(1, 9)}
TRAINING = {
    "parameters": ("# Params", ".3g"), "inference_parameters": ("Inf. Params", ".3g"), "step_ms": ("Step (ms)", ",.0f"),
    "forward_ms": ("Fwd", ",.0f"), "backward_ms": ("Bwd", ",.0f"), "optimizer_ms": ("Optim", ",.0f"),
    "tokens_per_second": ("Tok/s/GPU", ",.0f"), "teraflops": ("TF/GPU", ".3g"), "mfu": ("MFU", ".3f"),
    "samples_per_second": ("Samp/s", ".1f"),
}
HILP_TABLES = {  # by their numbers in arXiv 2608.05806
    2: Published("Speculative decoding on held-out training data (the paper's: code)", DRAFTING, {
        "MTP": [2.57, 0.545, 0.707, 0.633, 0.531, 0.310],
        "NextLat": [3.26, 0.580, 0.918, 0.652, 0.422, 0.328, 0.309, 0.285, 0.234, 0.234],
        "HiLP": [3.41, 0.592, 0.938, 0.645, 0.414, 0.367, 0.324, 0.324, 0.293, 0.340],
    }),
    3: Published("Speculative decoding on --data (the paper's: ClimbMix)", DRAFTING, {
        "MTP": [2.11, 0.162, 0.301, 0.141, 0.109, 0.098],
        "NextLat": [2.57, 0.483, 0.641, 0.504, 0.410, 0.375, 0.324, 0.312, 0.246, 0.254],
        "HiLP": [2.59, 0.491, 0.699, 0.492, 0.379, 0.395, 0.328, 0.406, 0.289, 0.289],
    }),
    5: Published("Parameters and training speed (the paper's: on B200s, with Samp/s for all eight)", TRAINING, {
        "NTP": [1.06e9, 1.06e9, 449, 119, 293, 37, 126_278, 898, 0.399, 123.3],
        "MTP": [1.25e9, 1.06e9, 916, 631, 243, 43, 61_789, 509, 0.226, 60.3],
        "NextLat": [1.08e9, 1.06e9, 542, 205, 295, 42, 104_505, 884, 0.393, 102.1],
        "HiLP": [1.27e9, 1.06e9, 690, 329, 315, 46, 81_653, 780, 0.347, 79.7],
    }),
    6: Published("How HiLP combines two inputs", {"val_loss": ("NTP loss", ".3f"), "step_ms": ("Step (ms)", ",.1f")}, {
        "concat": [4.113, 919.5],
        "glu_cross": [3.942, 818.9],
    }, heading="Mode"),
}
# fmt: on


def on_both(text: str, published: str, column: str, row: str, direction: Literal["<", ">"], than: str) -> list[Claim]:
    return [
        Claim(f"{text}, on {corpus}", published, column, (corpus, row), direction, (corpus, than))
        for corpus in ("code", "prose")
    ]


def sooner(row: str, K: int, published: str) -> Claim:
    text, setting = f"{row} finds siblings sooner than NTP, with {K} components", f"{K} components"
    return Claim(text, published, "steps to 75% a component", (setting, row), "<", (setting, "NTP"))


OURS, TOPIC, CODES, ROLLOUT = "our question", "topic probe", "codes, bits", "8-step rollout loss"
NEXT_TOKEN, TRADED = "next-token loss", "rollout loss + 6.4 × next-token loss"
SWAPPED, ZEROED = "nats added by another sequence's concepts", "nats added by zeros"
CONFOUNDED, UNLEARNED = "one tuning seed chose unequal learning rates", "it learned almost nothing"
LATENT = {f"NextLat, latent weight {weight}": f"nextlat --latent-weight {weight}" for weight in (0.42, 0.84, 1.68)}
UPPER = {f"HiLP, upper weight {w}": f"hilp --latent-weight 0.42 --upper-weight {w}" for w in (0.042, 0.42, 1)}
AFTER_8 = listed(lambda run: run.scores().get("rollout_ce", []), 8)
LOSSES: dict[str, Column] = {NEXT_TOKEN: (".4f", lambda run, _: run.last("val_loss")), ROLLOUT: AFTER_8}
WITHOUT = {"no KL": "nextlat --kl-weight 0", "no SmoothL1": "nextlat --latent-weight 0"}
DEPTHS = {f"{name}, depth {d}": f"{SIX[name]} --horizon {d}" for d in (1, 2, 3, 4) for name in ("NextLat", "HiLP")}
TOPIC_MARKS, CODE_MARKS = topics.references()

# What the experiments of each kind share, unless one says otherwise.
on_star = functools.partial(Experiment, columns=SOLVED, plot=ACCURACY, seeds=range(100, 105))
on_a5 = functools.partial(Experiment, settings={"A5": "--data a5-4"}, columns=TRACKING, plot=BY_POSITION)
on_text = functools.partial(Experiment, settings={"code": CODE}, columns=BITS, flags=NARROW)
tuned_on_text = functools.partial(on_text, grid=["lr=1.3e-2,2.5e-2,5e-2"])

EXPERIMENTS: dict[str, Experiment] = {}
# fmt: off
EXPERIMENTS["star"] = on_star(
    "80 min",
    rows={"NTP": "ntp", "MTP": "mtp", "MTP, linear": "mtp --variant linear --head-lr 3e-3"} | SIX,
    settings={"G(2,4)": "--data star-2-4"},
    seeds=range(100, 110),  # the task's settings were chosen on others
    scaled={
        "flags": STAR_PAPERS,
        "rows": SIX,
        "settings": {f"G({d},{n})": f"--data star-{d}-{n}" for d, n in [(2, 6), (2, 8), (5, 5)]},
    },
    claims=[
        Claim("NextLat beats NTP on path-star", "about 100% on G(5,5)", "accuracy", "NextLat", ">", "NTP"),
        Claim("FSP-BoW beats NTP on path-star", "100% on G(2,6) and G(2,8)", "accuracy", "FSP-BoW", ">", "NTP"),
        Claim("NTP does not solve path-star", "at chance on G(5,5)", "accuracy", "NTP", "<", 0.95),
    ],
)
EXPERIMENTS["star-kl"] = on_star(
    "10 min",
    rows=WITHOUT,  # `star` has both losses together
    settings={"G(2,4)": "--data star-2-4 --steps 1200"},
    seeds=range(400, 405),
    claims=[
        Claim("Without its KL, NextLat does not solve path-star", OURS, "accuracy", "no KL", "<", 0.95),
        Claim("The KL alone does better than SmoothL1 alone", OURS, "accuracy", "no SmoothL1", ">", "no KL"),
    ],
)
EXPERIMENTS["star-labels"] = on_star(
    "17 min",
    rows={"NTP": "ntp"},
    settings={f"{n} labels": f"--data star-3-3-{n}" for n in (8, 30)},
    flags="--steps 4000",
    claims=[
        Claim(f"NTP fails at G(3,3), with {labels}", "34%, with 30 labels", "accuracy", (labels, "NTP"), "<", 0.95)
        for labels in ("8 labels", "30 labels")
    ],
)
EXPERIMENTS["star-edges"] = on_star(
    "40 min",
    rows={"NTP": "ntp", "NextLat": "nextlat"},
    settings={"G(2,6)": "--data star-2-6-edges"},
    seeds=range(100, 110),
    claims=[
        Claim("NTP does not solve G(2,6), with a token for each edge", OURS, "accuracy", "NTP", "<", 0.95),
        Claim("NextLat beats NTP there", OURS, "accuracy", "NextLat", ">", "NTP"),
    ],
)
EXPERIMENTS["star-depth"] = on_star(
    "120 min",
    rows=DEPTHS | {f"NextLat, depth 4, {name}": f"{row} --horizon 4" for name, row in WITHOUT.items()},
    settings={"G(2,6)": "--data star-2-6-edges"},
    columns=SOLVED | {"depth": (".0f", lambda run, _: vars(run.cfg)["horizon"])},
    plot=Against("depth", "accuracy", ["NextLat", "HiLP"]),
    seeds=range(200, 206),
    claims=[
        Claim("HiLP's upper level looks far ahead without a long rollout", "its motive; not tested on path-star",
              "accuracy", "HiLP, depth 1", ">", "NextLat, depth 1"),
        Claim("It helps at depth 2", OURS, "accuracy", "HiLP, depth 2", ">", "NextLat, depth 2"),
        Claim("A deeper rollout helps NextLat", OURS, "accuracy", "NextLat, depth 4", ">", "NextLat, depth 1"),
        Claim("It needs its KL for that", OURS, "accuracy", "NextLat, depth 4", ">", "NextLat, depth 4, no KL"),
        Claim("It needs its SmoothL1", OURS, "accuracy", "NextLat, depth 4", ">", "NextLat, depth 4, no SmoothL1"),
    ],
)
EXPERIMENTS["star-heads"] = on_star(
    "30 min",
    rows={"MTP-2": "mtp --future-tokens 2", "FSP-BoW": "fsp"},
    settings={"G(2,4)": "--data star-2-4-edges --steps 1000", "G(2,6)": "--data star-2-6-edges"},
    grid=["head-lr=1e-4,2.5e-3"],
    claims=[
        Claim("MTP with one extra head does worse on a longer path", "it degrades",
              "accuracy", ("G(2,6)", "MTP-2"), "<", ("G(2,4)", "MTP-2")),
        Claim("FSP's bag beats it on the longer path", "100% on G(2,6) and G(2,8)",
              "accuracy", ("G(2,6)", "FSP-BoW"), ">", ("G(2,6)", "MTP-2")),
    ],
)
EXPERIMENTS["a5"] = on_a5(
    "60 min",
    rows={"NextLat": "nextlat", "NextLat, slow embeddings": "nextlat --embed-lr-scale 1"},
    seeds=range(300, 320),  # 100 to 109 took part in choosing the settings
    claims=[
        Claim("NextLat's dynamics track a state at over 95%, at twice the training length",
              "over 95% at three times", "dynamics, 8 elements", "NextLat", ">", 0.95),
    ],
)
EXPERIMENTS["a5-hilp"] = on_a5(
    "40 min",
    rows={"NextLat": "nextlat", "NextLat, concat": "nextlat --combine concat", "HiLP": "hilp"},
    seeds=range(110, 115),
    claims=[
        Claim("HiLP's upper level makes the dynamics last longer", OURS,
              "dynamics, 24 elements", "HiLP", ">", "NextLat, concat"),
    ],
)
EXPERIMENTS["countdown"] = Experiment(
    "30 min",
    rows={"NTP": "ntp", "NextLat": "nextlat"},
    settings={"Countdown": "--data {countdown}"},
    columns={"accuracy": SOLVED["accuracy"], "loss": (".3f", lambda run, _: run.last("val_loss"))},
    seeds=range(105, 110),  # 100 to 104 took part in choosing the default latent weight
    claims=[Claim("NextLat beats NTP on Countdown", "54.8% vs. 33.1%", "accuracy", "NextLat", ">", "NTP")],
)
EXPERIMENTS["siblings"] = Experiment(
    "20 min",
    rows={"NTP": "ntp", "FSP-BoW": "fsp", "FSP-RevLM": "fsp --summary revlm", "BoW, plain sum": "fsp --plain-sum"},
    settings={f"{K} components": f"--data siblings-{K}" for K in (2, 4, 8)},
    columns={
        "steps to 75% a component": (".0f", lambda run, _: coherent_at(run)),
        "speed-up": (".2f", lambda run, base: coherent_at(base) / coherent_at(run)),
        "accuracy": SOLVED["accuracy"],
    },
    plot=Curves("step", "fraction of coherent samples", ACCURACY.lines),
    flags="--steps 300 --eval-every 10",
    grid=["lr=1e-2,2e-2,4e-2,8e-2"],
    tuned_by=coherent_at,  # the claims are about speed, and a low learning rate often ends highest
    seeds=range(100, 105),
    scaled={"flags": STAR_PAPERS},
    claims=[
        sooner("FSP-BoW", 2, "sooner with few components"),
        Claim("BoW's gain fades as components are added", "gone beyond about 6",
              "speed-up", ("8 components", "FSP-BoW"), "<", ("2 components", "FSP-BoW")),
        sooner("FSP-RevLM", 2, "sooner throughout"),
        sooner("FSP-RevLM", 8, "sooner throughout"),
    ],
)
EXPERIMENTS["text"] = tuned_on_text(
    "60 min",
    rows=SIX | {
        "MTP-2": "mtp --future-tokens 2",  # one extra head: the baseline of NextLat's paper and of FSP's
        "MTP-Skip": "mtp --variant skip",
        "DeepSeek-MTP": "mtp --variant deepseek --future-tokens 2",
        "FSP-RevLM": "fsp --summary revlm",
    },
    settings={"code": CODE, "prose": PROSE},
    plot=[BPB],
    ranked_by=BPB,
    claims=[
        *on_both("NCP has a lower loss than NTP", "0.091 nats lower", BPB, "NCP", "<", "NTP"),
        *on_both("NextLat has a lower loss than MTP with one extra head", "perplexity 10.83 vs. 10.90",
                 BPB, "NextLat", "<", "MTP-2"),
    ],
)
EXPERIMENTS["little-text"] = on_text(
    "45 min",
    rows=SIX,
    settings={"little text": "--data {little} --val-data {rest}"},
    plot=[BPB],
    grid=["weight-decay=0.5,1.5,4.5", "steps=300,600,1200"],
    claims=[
        Claim(f"{row} has a lower loss than NTP, on little text", OURS, BPB, row, "<", "NTP")
        for row in list(SIX)[1:]
    ],
)
EXPERIMENTS["rollout"] = tuned_on_text(
    "11 min after text",
    rows={"NextLat": "nextlat", "HiLP": "hilp", "MTP-5": "mtp --future-tokens 5"},
    settings={"code": CODE, "prose": PROSE},
    columns={
        "acceptance length, greedy": score("accepted_per_step", ".2f"),
        ACCEPTED: SAMPLED,
        MATCH: score("own_avg_match", ".3f"),
        ROLLOUT: AFTER_8,
    },
    plot=Curves(
        "steps rolled out (teacher-forced)",
        "excess cross-entropy, nats",
        {"": lambda run: rolled_out(run.script.stem, run.scores(), "excess_ce")},
    ),
    claims=[
        *on_both("HiLP has more tokens accepted than NextLat", "3.41 vs. 3.26 on code, 2.59 vs. 2.57 on web text",
                 ACCEPTED, "HiLP", ">", "NextLat"),
        *on_both("HiLP has more tokens accepted than MTP-5", "3.41 vs. 2.57 on code, 2.59 vs. 2.11 on web text",
                 ACCEPTED, "HiLP", ">", "MTP-5"),
        *on_both("NextLat has more tokens accepted than MTP-5", "3.26 vs. 2.57 on code, 2.57 vs. 2.11 on web text",
                 ACCEPTED, "NextLat", ">", "MTP-5"),
        *on_both("HiLP's drafts match more than NextLat's", "0.592 vs. 0.580 on code, 0.491 vs. 0.483 on web text",
                 MATCH, "HiLP", ">", "NextLat"),
        *on_both("HiLP's drafts match more than MTP-5's", "0.592 vs. 0.545 on code, 0.491 vs. 0.162 on web text",
                 MATCH, "HiLP", ">", "MTP-5"),
        *on_both("HiLP's long rollouts err less than NextLat's", "lower curves, in figure 3",
                 ROLLOUT, "HiLP", "<", "NextLat"),
    ],
)
EXPERIMENTS["trade-off"] = on_text(
    "30 min",
    rows=LATENT | UPPER,
    # On other seeds, NextLat's curve had a slope of -6.4. So this sum hardly changes along it, and is lower below it.
    columns=LOSSES | {TRADED: (".3f", lambda run, base: AFTER_8[1](run, base) + 6.4 * run.last("val_loss"))},
    plot=Against(NEXT_TOKEN, ROLLOUT, ["NextLat", "HiLP"], paired=True),
    flags=SMALL,
    seeds=range(400, 420),
    ranked_by=ROLLOUT,
    claims=[
        Claim("HiLP's long rollouts err less than NextLat's, at the same latent weight", "lower curves, in figure 3",
              ROLLOUT, "HiLP, upper weight 1", "<", "NextLat, latent weight 0.42"),
        # The rule, fixed before the runs: HiLP lies below NextLat's curve only if all three of these hold.
        *[Claim(f"HiLP trades better than {row}", OURS, TRADED, "HiLP, upper weight 1", "<", row) for row in LATENT],
    ],
)
EXPERIMENTS["upper-weight"] = on_text(
    "10 min",
    rows={"D / 1536": "hilp --upper-weight 0.0833", "1": "hilp --upper-weight 1"},
    columns=LOSSES,
    flags="--eval-every 0",
    seeds=range(400, 405),
    claims=[
        Claim("At tiny, the paper's upper weight makes long rollouts err less", OURS, ROLLOUT, "1", "<", "D / 1536"),
        Claim("The default has a lower next-token loss", OURS, NEXT_TOKEN, "D / 1536", "<", "1"),
    ],
)
EXPERIMENTS["probe"] = on_text(
    "20 min",
    rows=SIX,
    columns={f"probe loss, {k} ahead": listed(lambda run: run.probed().get("loss", []), k) for k in (1, 2, 4, 8)},
    flags=AS_TUNED,
    claims=[
        Claim("NextLat's states tell more than NTP's about the token 4 ahead", "lower curves, up to 20 ahead",
              "probe loss, 4 ahead", "NextLat", "<", "NTP"),
        Claim("They tell more than MTP's about the token 8 ahead", "the same",
              "probe loss, 8 ahead", "NextLat", "<", "MTP"),
    ],
)
EXPERIMENTS["topics"] = Experiment(
    "8 min",
    rows={"NTP": "ntp", "NextLat": "nextlat", "HiLP": "hilp", "NCP": "ncp", "NCP, α = 0": "ncp --alpha 0"},
    settings={"topics": "--data {topics}"},
    columns={
        BPB: (".4f", BITS[BPB][1]),
        TOPIC: own(topics.measure, "probe", ".1%"),
        ROLLOUT: own(topics.measure, "rollout", ".3f"),
        CODES: own(topics.measure, "code_bits", ".2f"),
    },
    plot=[TOPIC, ROLLOUT, CODES],
    marks={TOPIC: TOPIC_MARKS, CODES: CODE_MARKS},
    flags=SMALL,
    grid=["lr=6e-3,1.3e-2,2.5e-2"],
    # Every setting ends at the same loss, so choosing by that would be choosing at random.
    tuned_by=lambda run: -measured(topics.measure, run, "probe"),
    seeds=range(100, 105),  # that rule was chosen on others
    claims=[
        Claim("NextLat's states hold a hidden topic better than NTP's", OURS, TOPIC, "NextLat", ">", "NTP"),
        Claim("HiLP's states hold it better than NextLat's", OURS, TOPIC, "HiLP", ">", "NextLat"),
        Claim("NCP's states hold it better than NTP's", OURS, TOPIC, "NCP", ">", "NTP"),
        Claim("HiLP's long rollouts keep it better than NextLat's", OURS, ROLLOUT, "HiLP", "<", "NextLat"),
        Claim("NCP's codes say more about it than the word", OURS, CODES, "NCP", ">", CODE_MARKS["the word alone"]),
        Claim("NCP's concept loss aligns its codes with it", OURS, CODES, "NCP", ">", "NCP, α = 0"),
    ],
)
EXPERIMENTS["combine"] = tuned_on_text(
    "5 min",
    rows={"concat": "hilp --combine concat", "glu_cross": "hilp --combine glu_cross"},
    columns={BPB: BITS[BPB]} | STEP_MS,
    flags=f"{NARROW} --steps 400",  # not text's runs, so that both rows are timed side by side
    claims=[
        Claim("HiLP's glu_cross has a lower loss than concat", "3.942 vs. 4.113", BPB, "glu_cross", "<", "concat"),
        Claim("It has a shorter step", "819 vs. 920 ms", "ms/step", "glu_cross", "<", "concat"),
    ],
)
EXPERIMENTS["concepts"] = tuned_on_text(
    "55 min",
    rows=concept_rows(18, 22),  # at this width, the codebooks and links weigh as much as two more layers
    scaled={"rows": concept_rows(17, 20)},
    settings={"code": f"{CODE} --layers 16 --optimizer muon"},
    columns=BITS | {ACCEPTED: SAMPLED, "top logit": score("max_attention_logit", ".1f")},
    plot=[BPB, "top logit"],
    flags="--width 32 --ffn 96 --heads 2 --seq-len 64 --steps 400 --eval-every 0",
    claims=[
        Claim("NCP reaches NTP's loss on half the tokens", "51.3% of them", BPB, "NCP, half the tokens", "<", "NTP"),
        Claim("NCP beats the compute-matched baseline", "a lower loss", BPB, "NCP", "<", "NTP, compute-matched"),
        Claim("Its concept module helps", "a lower loss", BPB, "concept module", "<", "NTP"),
        Claim("It costs less with --graft", OURS, BPB, "concept module, grafted", "<", "concept module"),
        Claim("Its residuals help", "0.032 nats lower, at 1B", BPB, "NCP without its loss", "<", "concept module"),
        Claim("They beat Block AttnRes", "0.014 nats lower, at 1B", BPB, "NCP", "<", "NCP, Block AttnRes"),
        Claim("Its own loss helps", "a lower loss", BPB, "NCP", "<", "NCP without its loss", CONFOUNDED),
        Claim("NCP adds to MTP", "0.0075 nats lower", BPB, "NCP + MTP-3", "<", "MTP-3", CONFOUNDED),
        Claim("The concept gate lengthens accepted drafts", "+4.17%, in a block drafter",
              ACCEPTED, "NCP + MTP-3 + gate", ">", "NCP + MTP-3"),
        Claim("Per-head QK norm holds logits lower than per-layer", "it stops their growth",
              "top logit", "NTP", "<", "NTP, per-layer QK norm"),
    ],
)
EXPERIMENTS["concept-swap"] = on_text(
    "3 min",
    rows={"NCP": "ncp"},
    columns={key: own(swapped_concepts, key, ".4f") for key in (SWAPPED, ZEROED)},
    flags=AS_TUNED,
    claims=[
        Claim("NCP's decoder uses what the predicted concept says", OURS, SWAPPED, "NCP", ">", 0.0),
        Claim("It does worse with zeros in the concept's place", OURS, ZEROED, "NCP", ">", 0.0),
    ],
)
EXPERIMENTS["adapt"] = tuned_on_text(
    "10 min",
    rows={"before": f"ncp {PROSE}"} | {
        label: f"ncp_ablations {CODE} --init-from {{baseline}} --adapt {label.lower()} --steps {{half}}"
        for label in ("VQ", "LoRA", "full")
    },
    settings={"prose to code": ""},
    columns={f"{name}, {BPB}": score("val_bpb", ".3f", f"{{{name}}}") for name in ("code", "prose")} | STEP_MS,
    claims=[
        Claim("Adapting NCP's codebooks forgets less than LoRA", "general scores move by +0.03 to +0.39 vs. −0.42",
              "prose, bits per byte", "VQ", "<", "LoRA", UNLEARNED),
        Claim("It forgets less than full tuning", "+0.03 to +0.39 vs. −0.97",
              "prose, bits per byte", "VQ", "<", "full", UNLEARNED),
        Claim("It runs faster than LoRA", "15,632 vs. 10,400 tokens/s", "ms/step", "VQ", "<", "LoRA"),
    ],
)
# fmt: on
