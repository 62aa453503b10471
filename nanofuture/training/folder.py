"""A run's folder: config.json, the source that trained it, its checkpoints and log.jsonl."""

import itertools
import json
import math
import os
import platform
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import MISSING, asdict
from pathlib import Path
from typing import Any

import torch
from torch.utils.serialization import config as serialization

from nanofuture import Objective, UserError
from nanofuture.base.arguments import in_own_types, plain
from nanofuture.base.console import listed
from nanofuture.base.disk import link_atomically, write_atomically
from nanofuture.data import task_files
from nanofuture.data.files import describes_a_run
from nanofuture.data.puzzles import built_in
from nanofuture.data.tokenizer import Tokenizer, kept_in
from nanofuture.training import provenance
from nanofuture.training.stored import as_it_behaved

FORMAT = 1
# What may change the updates in mid-run, besides some of a script's own flags.
SCHEDULE = ("steps", "lr", "clip", "warmup", "decay", "warmup_from", "added_lr", "embed_lr_scale")
WRITTEN = (  # the names that a run may write in its folder
    "config.json", "log.jsonl", "optimizer.txt", "checkpoint.pt", "checkpoint-*.pt", "best.pt", "tensorboard",
    "method.py", "task.py", "nanofuture", "tokenizer", "from-step-*",
)  # fmt: skip


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        """`path` is the folder, which stands for its latest checkpoint, or any checkpoint in it."""
        path = Path(path)
        self.names_a_checkpoint = path.suffix == ".pt" and not path.is_dir()
        self.folder = path.parent if self.names_a_checkpoint else path
        self.checkpoint = path if self.names_a_checkpoint else path / "checkpoint.pt"
        self.config, self.best, self.log = (self.folder / name for name in ("config.json", "best.pt", "log.jsonl"))
        self.unsaved = self.folder / ".unsaved"  # an empty file, which is there until the first save is whole

    def kept(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}.pt"

    @staticmethod
    def fresh(cls: type[Objective]) -> "RunFolder":
        for number in itertools.count(RunFolder._last_number(cls) + 1):
            run = RunFolder(f"runs/{cls.__name__.lower()}-{number}")
            with suppress(FileExistsError):  # another run may have started at the same moment
                run.folder.mkdir(parents=True)
                break
        return run

    @staticmethod
    def latest(cls: type[Objective]) -> str | None:
        """The last run of this script under runs/. A copy of a script keeps its class's name, so that is not enough."""
        for number in range(RunFolder._last_number(cls), 0, -1):
            run = RunFolder(f"runs/{cls.__name__.lower()}-{number}")
            if run.config.exists() and run.describe()["script"] == script_of(cls):
                return str(run.folder)
        return None

    @staticmethod
    def _last_number(cls: type[Objective]) -> int:
        endings = (path.name.partition("-")[2] for path in Path("runs").glob(f"{cls.__name__.lower()}-*"))
        return max((int(ending) for ending in endings if ending.isdecimal()), default=0)

    def other_checkpoints(self) -> list[Path]:
        found = sorted([*self.folder.glob("checkpoint*.pt"), *self.folder.glob("best.pt")])
        return [path for path in found if path != self.checkpoint]

    def occupied(self) -> bool:
        """Whether it holds a run. Other files, such as a job's log, may be there unless a run would write over them."""
        if describes_a_run(self.config) or (self.checkpoint.exists() and self.log.exists()):
            return True
        self._refuse_to_replace(WRITTEN)
        return False

    def _refuse_to_replace(self, names: Iterable[str]) -> None:
        found = [path for name in names for path in self.folder.glob(name)]
        if found or self.folder.is_file():
            theirs = listed(found or [self.folder])
            raise UserError(f"{self.folder} holds no run, and one would write over {theirs}; choose another --out")

    def stamp(self) -> object:
        """Changes whenever a process trains here."""
        files = [path.stat() for path in (self.log, self.checkpoint) if path.exists()]
        return [(status.st_size, status.st_mtime_ns) for status in files] or None

    def never_trained(self) -> bool:
        """Whether it was refused or stopped before its first step, so that there is nothing in it to lose."""
        logged = self.log.exists() and self.log.stat().st_size > 0
        return self.config.exists() and not logged and not any(self.folder.rglob("*.pt"))

    def describe(self, cls: type[Objective] | None = None) -> dict[str, Any]:
        """config.json; with `cls`, only if the run is of that objective."""
        try:
            info = json.loads(self.config.read_text(encoding="utf-8-sig"))
            version, objective, script, _ = info["format"], info["objective"], info["script"], info["flags"]["size"]
        except (FileNotFoundError, NotADirectoryError) as error:
            raise UserError(f"{self.folder} is not a run's folder: it has no config.json") from error
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.config} is damaged, or is not nanofuture's ({error!r})") from error
        if version > FORMAT:
            raise UserError(f"{self.folder} is in run format {version}; upgrade nanofuture to open it")
        if cls and objective != cls.__name__:
            above = RunFolder(self.folder.parent)
            if above.config.exists() and above.describe()["script"] == script:
                raise UserError(f"{self.folder} holds a {objective}, as one stage of {self.folder.parent}; open that")
            raise UserError(f"{self.folder} was trained with {objective}, not {cls.__name__}; open it with {script}")
        flags = as_it_behaved(info)
        if "cwd" in info and Path(info["cwd"]) != Path.cwd():  # its relative paths began in another folder
            for name in ("data", "val_data", "init_from"):
                path = flags.get(name)
                if path and path != "stdlib" and not built_in(path) and os.path.exists(Path(info["cwd"], path)):
                    flags[name] = str(Path(info["cwd"], path))
        if flags["data_kind"] == "task" and task_files.stamp(flags["data"]) != info.get("task_stamp"):
            flags["data_kind"] = "unconfirmed task"  # its file must not run until the user names it
        if tokenizer := kept_in(self.folder):
            flags["tokenizer"] = tokenizer
        return {"changes": []} | info | {"flags": flags}

    def flags(self, cls: type[Objective], at: float = math.inf) -> dict[str, Any]:
        """The stored flags, with the schedule that held at step `at`, if `cls` still understands them."""
        config, info = cls.config_class(), self.describe(cls)
        before = {name: f.metadata.get("before", MISSING) for name, f in config.declared().items()}
        flags = {name: value for name, value in before.items() if value is not MISSING} | info["flags"]
        adjustable = {*SCHEDULE, *config.own_flags()} - {"data"}  # `describe` has vouched for that path alone
        for change in reversed(info["changes"]):
            if change["step"] > at:
                flags |= {name: was for name, (was, _) in change["flags"].items() if name in adjustable}
        flags = config.stored_flags(flags)
        try:
            flags = in_own_types(config, flags, stored=True)
            config(**flags)
        except UserError as error:
            way_out = provenance.explanation(self.folder, self.step(), cls)
            raise UserError(f"the flags of {self.folder} do not suit this script ({error}); {way_out}") from error
        return flags

    def step(self) -> int:
        """That of the checkpoint, or 0."""
        return self.restore(weights=False)["step"] if self.checkpoint.exists() else 0

    def start(self, model: Objective, fingerprint: dict[str, Any], changes: list[dict[str, Any]], step: int) -> None:
        """Record the flags, the data and the source with which `model` is about to train on from `step`."""
        cls, cfg = type(model), model.cfg
        if not self.config.exists():
            self._refuse_to_replace(provenance.scripts(*provenance.classes_of(model)))
        info = {
            "format": FORMAT,
            "objective": cls.__name__,
            "script": script_of(cls),
            "flags": asdict(cfg),
            "changes": changes,
            "data": fingerprint,
            "task_stamp": task_files.stamp(cfg.data) if cfg.data_kind == "task" else None,
            "cwd": str(Path.cwd()),
            "versions": {"python": platform.python_version(), "torch": torch.__version__},
        }
        try:
            text = json.dumps(info, indent=2, default=plain)
        except (TypeError, ValueError) as error:
            raise UserError("a flag's value cannot be stored; use numbers, strings, paths or tuples") from error
        # config.json comes first, since it marks the folder as a run.
        write_atomically(self.config, lambda file: file.write(text.encode()))
        if not self.checkpoint.exists():
            self.unsaved.touch()
        if cfg.data_kind == "task":
            task_files.keep_in(self.folder, cfg.data)
        Tokenizer(cfg.tokenizer).keep_in(self.folder)
        provenance.keep(self.folder, step, model)

    def copy_from(self, parent: "RunFolder", state: dict[str, Any]) -> None:
        """Begin as a branch: with that checkpoint of `parent`, and its log up to there."""
        with parent.log.open("rb") as log:
            write_atomically(self.log, lambda file: file.write(log.read(state["log_size"])))
        self.save(state | {"copies": []})

    def append(self, line: dict[str, Any]) -> None:
        with self.log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def lines(self) -> list[dict[str, Any]]:
        """The log's whole lines; for a checkpoint, those up to it."""
        lines = [json.loads(line) for line in self.log.read_text(encoding="utf-8").split("\n")[:-1]]
        last = self.step() if self.names_a_checkpoint else math.inf
        return [line for line in lines if line["step"] <= last]

    def rewind_log(self, size: int) -> None:
        """Drop what was logged after the checkpoint: those steps are about to run again."""
        with self.log.open("ab") as file:
            file.truncate(min(size, file.tell()))

    def save(self, state: dict[str, Any]) -> None:
        """Write checkpoint.pt, and give it the further names in state["copies"]."""
        with self.log.open("ab") as log:
            os.fsync(log.fileno())
            state = state | {"format": FORMAT, "log_size": log.tell()}
        with serialization.patch("save.compute_crc32", True):  # type: ignore[attr-defined]  # `restore` checks them
            write_atomically(self.checkpoint, lambda file: torch.save(state, file))
        self.unsaved.unlink(missing_ok=True)
        self.make_copies(state)

    def make_copies(self, state: dict[str, Any]) -> None:
        """Resuming calls this too, so that a kill or a full disk in the middle of a save loses none of them."""
        for name in state.get("copies", ()):
            link_atomically(self.checkpoint, self.folder / Path(name).name)

    def restore(self, weights: bool = True) -> dict[str, Any]:
        """The checkpoint, if its checksums hold. A caller that reads no tensor can spare theirs with `weights`."""
        if not self.checkpoint.exists():
            others = listed(path.name for path in self.other_checkpoints())
            way_out = f"that folder has {others}" if others else "train the run further with --resume"
            raise UserError(f"there is no {self.checkpoint}; {way_out}")
        try:
            with zipfile.ZipFile(self.checkpoint) as archive:
                for member in archive.infolist():
                    if weights or "/data/" not in member.filename:
                        archive.read(member)  # raises if the checksum is wrong; torch never looks
            return torch.load(self.checkpoint, map_location="cpu", weights_only=True, mmap=True)
        except (PermissionError, MemoryError):
            raise
        except Exception as error:  # damage to a header can surface as almost anything
            # A hard link to the damaged file is damaged too.
            others = listed(path for path in self.other_checkpoints() if not path.samefile(self.checkpoint))
            way_out = f", or go on from one that is kept beside it, with --branch: {others}" if others else ""
            raise UserError(f"{self.checkpoint} is truncated or damaged; copy it again{way_out}") from error

    def load_weights(self, model: Objective, state: dict[str, Any], allow_changed_code: bool) -> None:
        """Refuses them if they do not fit, or if the model would compute something else with them than it did."""
        try:
            model.load_state_dict(state["model"])
        except RuntimeError as error:
            detail = str(error).splitlines()[1].strip().rstrip(".")
            way_out = provenance.explanation(self.folder, state["step"], *provenance.classes_of(model))
            raise UserError(f"{self.checkpoint} does not fit this model ({detail}); {way_out}") from error
        provenance.check(model, self.folder, state, allow_changed_code)


def script_of(cls: type[Objective]) -> str:
    """The name of its file. A run's own copy, method.py, goes by the name that it was copied from."""
    source = [*provenance.source_files(cls), Path("method.py")][0]
    for folder in source.resolve().parents[:2]:
        if source.name == "method.py" and describes_a_run(folder / "config.json"):
            return RunFolder(folder).describe()["script"]
    return source.name
