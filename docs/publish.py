"""`python reproduce.py publish`: draws the tables and pictures of the results from their data file."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from nanofuture import Config
from nanofuture.base.console import notice
from nanofuture.extras.lab.experiment import Experiment
from nanofuture.extras.lab.plots import draw
from nanofuture.extras.lab.report import Row, table
from nanofuture.extras.lab.results import VERDICTS, tabulate, verdicts

# The claims on the results page itself: an experiment, the start of a claim, and a sentence for its two means.
HEADLINES = [
    ("star", "NextLat beats", "NextLat solves {} of the puzzles, and NTP {}."),
    ("star", "FSP-BoW beats", "FSP solves {}, and NTP {}."),
    ("star-heads", "MTP with one", "It solves {} of paths with six nodes, and {} with four."),
    ("star-depth", "HiLP's upper level", "At depth 1, HiLP solves {} and NextLat {}, which is chance."),
    ("a5", "NextLat's dynamics", "They get {} of the sequences right, against a bar of {}."),
    ("countdown", "NextLat beats", "NextLat solves {}, and NTP {}."),
    ("siblings", "FSP-RevLM finds siblings sooner than NTP, with 8", "FSP takes {} steps, and NTP {}."),
    ("text", "NextLat has a lower", "NextLat ends at {} bits per byte, and MTP-2 at {}."),
    ("rollout", "NextLat has more", "NextLat's acceptance length is {}, and MTP-5's {}."),
    ("rollout", "HiLP has more tokens accepted than NextLat", "HiLP's acceptance length is {}, and NextLat's {}."),
    ("trade-off", "HiLP's long rollouts", "At the paper's upper weight, HiLP's loss is {} nats, and NextLat's {}."),
    ("text", "NCP has", "NCP ends at {} bits per byte, and NTP at {}."),
    ("concepts", "NCP reaches", "In a narrower model, NCP is then at {} bits per byte, and NTP ends at {}."),
]


def data_file(page: Path) -> Path:
    return page.with_suffix("") / "metrics.jsonl"


def read(page: Path) -> dict[str, list[Row]]:
    """Each experiment's results. The file has a line for each row of each."""
    found: dict[str, list[Row]] = {}
    for line in data_file(page).read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        row = {name: [math.nan if x is None else x for x in v] if type(v) is list else v for name, v in row.items()}
        found.setdefault(row["experiment"], []).append(row)
    return found


def _compact(markdown: str) -> str:
    return re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", markdown))


def filled(text: str, experiments: dict[str, Experiment], results: dict[str, list[Row]]) -> str:
    """The page, with a fresh table of the headline claims between its two marks."""
    judged = []
    for name, start, sentence in HEADLINES:
        row = next(row for row in verdicts(experiments[name], results[name]) if row["claim"].startswith(start))
        judged.append(row | {"ours": sentence.format(*row["means"]), "experiment": f"[`{name}`](#{name})"})
    columns = {"claim": "{claim}", "the paper": "{published}", "ours": "{ours}", "verdict": "{verdict}"}
    columns["experiment"] = "{experiment}"
    before, start, rest = text.partition("<!-- verdicts -->\n")
    _, end, after = rest.partition("<!-- end -->")
    Config.require(start and end, "the page has no <!-- verdicts --> and <!-- end --> to put the table between")
    return f"{before}{start}{_compact(table(judged, columns))}\n{end}{after}"


def every_table(text: str, experiments: dict[str, Experiment], results: dict[str, list[Row]]) -> str:
    """The page of tables, with all but its introduction written afresh."""
    parts = [text.partition("\n\n## ")[0]]
    for name in filter(results.__contains__, experiments):
        picture = f"![The plot of {name}, with every seed]({name}.png)"
        judged = table(verdicts(experiments[name], results[name]), VERDICTS)
        parts += [f"## {name}", _compact(tabulate(experiments[name], results[name])), picture, _compact(judged)]
    return "\n\n".join(parts) + "\n"


def publish(experiments: dict[str, Experiment], names: list[str], out: Path, page: Path, order: Sequence[str]) -> None:
    """Takes the named experiments' latest results from `out` into the data file, then draws all that it holds."""
    data = data_file(page)
    lines = data.read_text(encoding="utf-8").splitlines()
    for name in names:
        Config.require(name in experiments, f"there is no experiment {name!r}; try {', '.join(experiments)}")
        Config.require((out / f"{name}.json").is_file(), f"{out} has no results yet; first run: reproduce.py {name}")
        lines = [line for line in lines if json.loads(line)["experiment"] != name]
        for row in json.loads((out / f"{name}.json").read_text(), parse_float=lambda x: float(f"{float(x):.5g}")):
            del row["runs"]  # these, and the whole command, hold paths of one machine
            row["command"] = experiments[name].rows[row["row"]]
            lines.append(json.dumps({"experiment": name} | row, separators=(",", ":")))
    data.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    results = read(page)
    for path, rewrite in [(page, filled), (data.with_name("README.md"), every_table)]:
        path.write_text(rewrite(path.read_text(encoding="utf-8"), experiments, results), encoding="utf-8")
    notice(f"wrote {data} and {page}")
    for name in names or results:
        draw(experiments[name], results[name], data.with_name(f"{name}.png"), order)
