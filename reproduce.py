"""Controlled comparisons: of the papers' claims at laptop size, and of your own idea. docs/results.md has our results.

    python reproduce.py                  the experiments, and what each costs
    python reproduce.py NAME             run one; finished runs are skipped, and broken ones resumed
    python reproduce.py sweep METHOD...  any scripts, tuned alike and judged against the first: see sweep --help
    python reproduce.py compare RUN...   any runs, against tokens, FLOPs and time; or by --plot KEY..., or by --probe
    python reproduce.py tables RUN...    the HiLP paper's tables and figure 3, from finished runs: see tables --help
    python reproduce.py publish [NAME]   keep an experiment's results in docs/, and draw the tables and plots from them

Training flags, such as --steps or --device, apply to every run. --size replaces the laptop's shape.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import runpy
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics as reference
from typing import Any

import torch

import nanofuture as nf
from nanofuture.base.arguments import Parser, as_words, flag_parser
from nanofuture.base.console import need, one_line_errors
from nanofuture.base.disk import as_json, write_atomically
from nanofuture.config import GPU_SIZES, SIZES
from nanofuture.extras.lab import sweep
from nanofuture.extras.lab.experiment import Experiment
from nanofuture.extras.lab.keys import fingerprint
from nanofuture.extras.lab.plots import draw, draw_runs
from nanofuture.extras.lab.race import timed
from nanofuture.extras.lab.report import Row, style, table
from nanofuture.extras.lab.results import VERDICTS, tabulate, verdicts
from nanofuture.extras.lab.schedule import Schedule, counted_flops
from nanofuture.extras.lab.search import refuse_both
from nanofuture.extras.probe import probe
from nanofuture.flags import spelled
from nanofuture.training.device import pick_device
from nanofuture.training.folder import RunFolder
from nanofuture.training.scripts import Script, shipped
from nanofuture.training.settings import corpus_of

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "examples"))
from claims import EXPERIMENTS, FIGURE_3, HILP_TABLES, SIX, rolled_out, topics  # noqa: E402

METHODS = list(SIX.values())  # in the order of their colours
SWEEP = """Any scripts, tuned alike, and judged against the first on fresh seeds. See docs/sweep.md.

    python reproduce.py sweep ntp "mine.py --weight 0.1" --grid lr=7e-3,1.3e-2,2.5e-2 --steps 300

Training flags, such as --steps or --data, apply to every method.
"""
TABLES = """The HiLP paper's tables 2, 3, 5 and 6 beside ours, and its figure 3. See docs/hilp-1b.md.

    python reproduce.py tables runs/ntp-1b runs/mtp-1b runs/nextlat-1b runs/hilp-1b --data data/climbmix
"""
BACKBONE = "size layers width ffn heads kv_heads head_dim qk_norm seq_len vocab_size tie optimizer"
COMPARED = {
    "run": "{run}", "objective": "{objective}", "data": "{data}", "tokens": "{tokens:,}", "FLOPs": "{FLOPs:.3g}",
    "seconds": "{seconds:,.0f}", "nats/token": "{val_loss:.4f}", "bits per byte": "{val_bpb:.4f}",
    "accuracy": "{accuracy:.1%}",
}  # fmt: skip


def flops_a_token(cls: type[nf.Objective], cfg: nf.Config) -> float:
    """Training a reverse model first is part of the cost, unless a finished one was reused."""
    own_teacher = getattr(cfg, "summary", None) == "revlm" and not getattr(cfg, "teacher", None)
    return sum(counted_flops(model, cfg) for model in [cls, *[Script.of("ntp").objective] * own_teacher])


def at_size(experiment: Experiment, size: str | None) -> Experiment:
    if size is None:
        return replace(experiment)  # a copy, which the other flags may change
    changes: dict[str, Any] = {} if size == "tiny" else {"grid": ()} | experiment.scaled
    scaled = replace(replace(experiment, flags=""), **changes)
    return replace(scaled, flags=f"--size {size} {scaled.flags}")


def schedule_of(experiment: Experiment, args: argparse.Namespace, typed: list[str]) -> Schedule:
    if args.jobs is None:
        device = Script.of("ntp").flags(typed).get("device")
        kind = pick_device(device).type
        every_gpu = torch.cuda.device_count() if kind == "cuda" and device in (None, "cuda") else 1
        args.jobs = torch.get_num_threads() if kind == "cpu" else every_gpu
    if args.seeds is not None:
        experiment.seeds = range(experiment.seeds.start, experiment.seeds.start + args.seeds)
    counts = len(experiment.seeds), args.jobs, experiment.tuning_seeds
    nf.Config.require(min(counts) >= 1, "--seeds, --tuning-seeds and --jobs must be at least 1")
    return Schedule(experiment, typed, args.out, args.jobs, corpora(experiment, args), flops_a_token)


def corpora(experiment: Experiment, args: argparse.Namespace) -> dict[str, str]:
    """What {code}, {prose} and the other names of data stand for, where the experiment uses them."""
    # The only prose that every Python carries: its reference's paragraphs, each once, without its examples.
    prose = [*dict.fromkeys(p.rstrip() for text in reference.values() for p in text.split("\n\n") if p[:1].isalpha())]
    texts: dict[str, Callable[[], list[str]]] = {
        "prose": lambda: prose,
        "little": lambda: prose[::4],
        "rest": lambda: [paragraph for i, paragraph in enumerate(prose) if i % 4],
        "topics": lambda: [topics.text()],
    }
    places, names = {"code": "stdlib", "countdown": str(HERE / "examples/countdown.py")}, {}
    for name in (name for name in [*places, *texts] if f"{{{name}}}" in str([experiment.rows, experiment.settings])):
        given = getattr(args, name, None)
        if not given and hasattr(args, name) and args.size in GPU_SIZES:
            raise nf.UserError(f"--size {args.size} needs a large --{name} corpus")
        if not given and name in texts:
            given = args.out / f"{name}.txt"
            args.out.mkdir(parents=True, exist_ok=True)
            write_atomically(given, lambda file: file.write("\n\n".join(texts[name]()).encode()))  # noqa: B023
        names[f"{{{name}}}"] = str(given or places[name])
    return names


def reproduce(args: argparse.Namespace, typed: list[str]) -> None:
    experiment, flags = at_size(EXPERIMENTS[args.name], args.size), Script.of("ntp").flags(typed)
    varied = {"--seed", "--data", "--resume", "--stop-at", "--init-from", "--branch"}
    varied |= {word for row in experiment.rows.values() for word in row.split()}
    if refused := sorted(varied & set(map(spelled, flags)) - {"--steps"}):
        raise nf.UserError(f"{args.name} sets {refused[0]} itself; see --help for --seeds, --code and --prose")
    if args.grid:
        experiment.grid = args.grid
        refuse_both(flags, args.grid)
    schedule = schedule_of(experiment, args, typed)
    schedule.announce(experiment.seeds)
    if args.dry_run:
        return
    results = schedule.carry_out(experiment.seeds)
    text, stem = tabulate(experiment, results), args.out / "-".join(filter(None, [args.name, args.size]))
    if judged := verdicts(experiment, results):
        text += "\n\n" + table(judged, VERDICTS)
    stem.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(as_json(results))
    print(text)
    draw(experiment, results, stem.with_suffix(".png"), METHODS)


def add_shared_flags(parser: Parser, seeds: str) -> None:
    tuning = "values that every method is tuned over; repeat it for more flags"
    parser.add_argument("--grid", action="append", default=[], metavar="FLAG=V,V...", help=tuning)
    parser.add_argument("--seeds", type=int, metavar="N", help=f"fresh seeds for each method (default: {seeds})")
    parser.add_argument("--jobs", type=int, help="runs at once; unset: one a core, or one a GPU")
    parser.add_argument("--dry-run", action="store_true", help="say what it would cost, and train nothing")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"), help="for runs, tables and plots")


def run_sweep(argv: list[str]) -> None:
    parser = Parser("reproduce.py sweep", description=SWEEP)
    parser.add_argument("rows", nargs="*", metavar="METHOD", help="a name or a path, quoted with its own flags")
    add_shared_flags(parser, seeds="5")
    parser.add_argument("--tuning-seeds", type=int, default=1, metavar="N", help="for each setting (default: 1)")
    parser.add_argument("--equal", choices=["tokens", "flops"], help="give each method the steps that the first's buy")
    parser.add_argument("--figure", type=Path, metavar="FILE", help="also write the plot here: .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags, rest = flag_parser(nf.Config, add_help=False).parse_known_args(argv)
    out = ["--out", vars(flags).pop("out")] if "out" in flags else []  # the sweep's folder, not a run's
    args, unknown = parser.parse_known_intermixed_args([*rest, *out])
    for word in unknown[:1]:
        raise nf.UserError(f'{word} is not a flag that every script has; put it in the quotes: "mine.py {word} ..."')
    if args.figure:
        nf.Config.require(args.figure.suffix.lower() in sweep.FIGURES, "--figure must end in .png, .svg or .pdf")
        need("plot", "matplotlib")

    experiment = sweep.as_experiment(args.rows, args.grid, args.equal, args.tuning_seeds)
    with contextlib.redirect_stdout(sys.stderr):  # a script may print as it is imported and metered
        schedule = schedule_of(experiment, args, as_words(vars(flags)))
        sweep.check(schedule)
        schedule.announce(experiment.seeds)
        if len(experiment.seeds) < 2:
            nf.notice("one seed gives no interval, so every verdict will be: within noise")
        if args.dry_run:
            return
        results = schedule.carry_out(experiment.seeds)
    text, findings = sweep.markdown(experiment, results), as_json(sweep.findings(experiment, results))
    (args.out / "sweep.md").write_text(text + "\n", encoding="utf-8")
    (args.out / "sweep.json").write_text(findings)
    print(findings if args.json else text)
    for path in filter(None, [args.out / "sweep.png", args.figure]):
        draw(experiment, results, path, METHODS, dpi=300)


def script_of(folder: str) -> str:
    return Path(RunFolder(folder).describe()["script"]).stem


def objective_of(folder: str) -> type[nf.Objective]:
    """A run may be a stranger's, so the script that it names is executed only if it is one of ours."""
    script = script_of(folder)
    nf.Config.require(script in shipped(), f"{folder} is a run of {script}.py; use that script's own probe and eval")
    return Script.of(script).objective


def log_of(folder: str) -> list[Row]:
    run = RunFolder(folder)
    return run.lines() if run.config.exists() and run.log.exists() else []


def looks(folders: Iterable[str]) -> list[dict[str, str]]:
    return style([script_of(folder) for folder in folders], METHODS)


def compare(folders: list[str], path: Path | None) -> list[Row]:
    rows, curves, data = [], {}, set()
    for folder in folders:
        run, lines = RunFolder(folder), [line for line in log_of(folder) if "val_bpb" in line]
        if not lines:
            nf.notice(f"skipping {run.folder}: it is not a run with a validation in bits per byte")
            continue
        info, teacher = run.describe(), RunFolder(run.folder / "teacher")
        data.add(str(info["data"]))
        if earlier := info["flags"]["init_from"]:
            nf.notice(f"{run.folder} started from {earlier}, whose tokens, FLOPs and seconds are not counted")
        cost = math.nan  # for a method file that lives elsewhere
        if script_of(folder) in shipped():
            cls = objective_of(folder)
            cost = flops_a_token(cls, cls.config_class()(**run.flags(cls)))
        before = teacher.lines()[-1]["seconds"] if teacher.log.exists() else 0
        curves[folder] = [x | {"FLOPs": cost * x["tokens"], "seconds": x["seconds"] + before} for x in lines]
        labels = {"run": str(Path(folder)), "objective": info["objective"], "data": info["flags"]["data"]}
        rows.append(labels | curves[folder][-1])
    nf.Config.require(rows or path is None, "name the runs to compare: reproduce.py compare RUN...")
    if len(data) > 1:
        nf.notice("these runs differ in their data or tokenizer")
    if path:
        y = "accuracy" if all("accuracy" in row for row in rows) else "val_bpb"
        draw_runs(path, curves, looks(curves), [(x, y) for x in ("tokens", "FLOPs", "seconds")])
    return rows


def plot(folders: list[str], keys: list[str], path: Path) -> None:
    """A panel for each key, with a line for each run that logged it."""
    need("plot", "matplotlib")
    logs = {folder: lines for folder in folders if (lines := log_of(folder))}
    nf.Config.require(logs, "name the runs to compare: reproduce.py compare RUN... --plot KEY...")
    logged = dict.fromkeys(key for lines in logs.values() for line in lines for key in line)
    for key in keys:
        nf.Config.require(key in logged, f"no run has logged {key!r}; they have {', '.join(logged)}")
    draw_runs(path, logs, looks(logs), [("step", key) for key in keys])


def plot_probes(folders: list[str], path: Path) -> None:
    need("plot", "matplotlib")
    nf.Config.require(folders, "name the runs to probe: reproduce.py compare RUN... --probe")
    x, ys, curves = "tokens ahead", ["probe loss, nats", "probe accuracy"], {}
    for folder in folders:
        model = nf.load(objective_of(folder), folder)
        found = probe(model, corpus_of(model.cfg))
        curves[folder] = [dict(zip([x, *ys], row)) for row in zip(itertools.count(1), found["loss"], found["accuracy"])]
    draw_runs(path, curves, looks(curves), [(x, y) for y in ys])


def training_speeds(folders: list[str]) -> list[Row]:
    """What bench.py measures of each run's model, here and now: a log does not say where a step's time went."""
    methods, runs = [], [RunFolder(folder).flags(objective_of(folder)) for folder in folders]
    for folder, flags in zip(folders, runs):
        names = [*BACKBONE.split(), *objective_of(folder).config_class().own_flags()]
        methods.append(shlex.join([script_of(folder), *as_words({name: flags[name] for name in names})]))
    nf.notice("timing each model's training step with bench.py train")
    words = ["train", "--json", *as_words({"size": runs[0]["size"]}), "--objectives", *methods]
    rows = json.loads(timed([str(HERE / "bench.py"), *words], Path.cwd())[1])["train"]
    for row, flags in zip(rows, runs):
        if speed := row.get("tokens_per_second"):
            row |= {"teraflops": speed * row["flops"] / 1e12, "samples_per_second": speed / flags["seq_len"]}
    return rows


def evaluated(folder: str, words: list[str]) -> Row:
    """What `eval` prints, with a key for each draft's match rate."""
    nf.notice(shlex.join(["eval", folder, *words]))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        nf.main(objective_of(folder), ["eval", folder, "--json", *words])
    scores = json.loads(printed.getvalue())
    return scores | {f"match_{K}": match for K, match in enumerate(scores.get("own_draft_match", []), 1)}


def run_tables(argv: list[str]) -> None:
    parser = Parser("reproduce.py tables", description=TABLES)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="for table 6, add one of hilp.py --combine concat")
    parser.add_argument("--data", metavar="DIR", help="other text, whose validation split table 3 scores")
    parser.add_argument("--prompts", type=int, default=256, metavar="N", help="for acceptance lengths (default: 256)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"), help="for the tables and the figure")
    args = parser.parse_intermixed_args(argv)
    nf.Config.require(args.prompts >= 1, "--prompts must be at least 1")
    infos = [RunFolder(folder).describe() | nf.progress(folder) for folder in args.runs]
    if len({(info["tokens"], str(info["data"])) for info in infos}) > 1:
        nf.notice("these runs differ in their data, or in how many tokens they have trained on")
    splits: dict[int, list[str]] = {2: []}  # by table, the flags of `eval`
    if args.data:
        fingerprint(args.data)  # bad data is refused before anything is timed
        splits[3] = ["--data", args.data, "--split", "val"]

    ours: dict[int, list[Row]] = {number: [] for number in HILP_TABLES}
    drawn = []
    for folder, info, speed in zip(args.runs, infos, training_speeds(args.runs)):
        flags, script = info["flags"], script_of(folder)
        mode = flags["combine"] if script == "hilp" else None
        source = folder if info["step"] == flags["steps"] else f"{folder}, unfinished"
        labels = {"model": "HiLP, concat" if mode == "concat" else info["objective"], "source": source}
        sample = as_words({"prompts": args.prompts, "eval_tokens": flags["eval_tokens"]})
        scores = {number: evaluated(folder, [*sample, *words]) for number, words in splits.items()}
        ours[5].append(labels | speed)
        if mode:
            ours[6].append(labels | speed | scores[2] | {"model": mode})
        for number, setting in zip(splits, ["the runs' own data", args.data]):
            if "match_1" in scores[number]:
                ours[number].append(labels | scores[number])
                curves = {name: [rolled_out(script, scores[number], key)] for name, key in FIGURE_3.items()}
                drawn.append({"setting": setting, "row": source, "command": script, "curves": curves})

    tables = {number: paper.beside(ours[number]) for number, paper in HILP_TABLES.items()}
    text = "\n\n".join(f"Table {number}: {HILP_TABLES[number].markdown(rows)}" for number, rows in tables.items())
    print(as_json(tables) if args.json else text)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "tables.md").write_text(text + "\n", encoding="utf-8")
    if drawn:
        draw(EXPERIMENTS["rollout"], drawn, args.out / "figure-3.png", METHODS)


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=[*EXPERIMENTS, "sweep", "compare", "tables", "publish"])
    parser.add_argument("--size", choices=SIZES, help="this size, with the papers' settings where they are known")
    add_shared_flags(parser, seeds="the experiment's own")
    parser.add_argument("--code", help="as --data; unset: stdlib")
    parser.add_argument("--prose", help="as --data; unset: the paragraphs of Python's language reference")
    parser.add_argument("--plot", nargs="+", metavar="KEY", help="for compare: draw these keys of the log by step")
    parser.add_argument("--probe", action="store_true", help="for compare: draw each run's linear probes, 1 to 8 ahead")
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # for ±, in a Windows pipe
    with one_line_errors():
        if argv[:1] == ["sweep"]:
            return run_sweep(argv[1:])
        if argv[:1] == ["tables"]:
            return run_tables(argv[1:])
        args, rest = parser.parse_known_args(argv)
        nf.Config.require(args.name not in ("sweep", "tables"), f"{args.name} comes first, before any flag")
        nf.Config.require(args.name == "compare" or not (args.plot or args.probe), "--plot and --probe are for compare")
        if args.name is None:
            nf.Config.require(not rest, f"name an experiment first: {', '.join(EXPERIMENTS)}")
            rows = [{"name": name, "cost": e.cost, "claim": e.claims[0].text} for name, e in EXPERIMENTS.items()]
            print(table(rows, {"name": "{name}", "on 2 cores, estimated": "{cost}", "a claim to test": "{claim}"}))
        elif args.name == "compare":
            if args.plot:
                plot(rest, args.plot, args.out / "compare.png")
            if args.probe:
                plot_probes(rest, args.out / "probes.png")
            print(table(compare(rest, None if args.plot else args.out / "compare.png"), COMPARED))
        elif args.name == "publish":
            page, publisher = HERE / "docs/results.md", HERE / "docs/publish.py"
            nf.Config.require(publisher.is_file(), f"publish writes to {page}, which only a checkout has")
            runpy.run_path(str(publisher))["publish"](EXPERIMENTS, rest, args.out, page, METHODS)
        else:
            reproduce(args, rest)


if __name__ == "__main__":
    main()
