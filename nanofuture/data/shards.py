"""Token files on disk: ours, and nanoGPT's, llm.c's, modded-nanogpt's and build-nanogpt's, read in place."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nanofuture.base.errors import UserError

FORMAT = 1
UNFINISHED = "UNFINISHED"  # the first file that data.py writes and the last that it removes
SHARD_TOKENS = 10**8
LLMC_GPT2, LLMC_LLAMA3, LLMC_HEADER = 20240520, 20240801, 1024  # the header is 256 int32: magic, version, tokens


@dataclass(frozen=True)
class Shard:
    """Mapped for each read and not kept open, so neither memory nor open files grow with the corpus."""

    path: Path
    dtype: np.dtype
    offset: int
    length: int

    def __post_init__(self) -> None:
        found, expected = self.path.stat().st_size, self.offset + self.length * self.dtype.itemsize
        if found != expected:
            raise UserError(f"{self.path} is truncated or damaged: {found:,} bytes, not {expected:,}; copy it again")

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> np.ndarray:
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, (self.length,))[span])


class ShardWriter:
    """Appends one split's tokens to numbered .npy files."""

    def __init__(self, folder: Path, split: str, dtype: np.dtype) -> None:
        self.folder, self.split, self.dtype = folder, split, dtype
        self.shards: dict[str, int] = {}
        self.tokens = self.bytes = 0
        self.file: BinaryIO | None = None

    def write(self, tokens: np.ndarray) -> None:
        while len(tokens):
            if self.file is None:
                self.name = f"{self.split}-{len(self.shards):05d}.npy"
                self.file, self.shards[self.name] = (self.folder / self.name).open("wb"), 0
                self._header(self.file)
            room = SHARD_TOKENS - self.shards[self.name]
            part, tokens = tokens[:room], tokens[room:]
            self.file.write(part.astype(self.dtype, copy=False).data)
            self.shards[self.name] += len(part)
            self.tokens += len(part)
            if len(part) == room:
                self.close()

    def close(self) -> None:
        if self.file is not None:
            with self.file as file:
                file.seek(0)
                self._header(file)  # numpy pads a header so that the length can grow in place
                file.flush()
                os.fsync(file.fileno())
            self.file = None

    def _header(self, file: BinaryIO) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.shards[self.name],)}
        np.lib.format.write_array_header_1_0(file, header)


def open_shards(folder: Path) -> tuple[list[Shard], list[Shard], str | None] | None:
    """The training and validation shards and, if recorded, their tokenizer. None if the folder holds no shards."""
    if (folder / UNFINISHED).exists():
        raise UserError(f"the preparation of {folder} did not finish; run data.py again")
    if (folder / "meta.pkl").exists():  # never unpickled: that would run whatever it holds
        raise UserError(
            f"{folder} is a character-level nanoGPT folder; pass its text instead: --data {folder}/input.txt"
        )
    files = sorted(f for f in folder.iterdir() if f.suffix in (".npy", ".bin") and not f.name.startswith("."))
    if not files:
        return None
    if (folder / "meta.json").exists() or any(f.match("*-[0-9][0-9][0-9][0-9][0-9].npy") for f in files):
        return _ours(folder)
    train, val = ([f for f in files if split in f.stem.split("_")] for split in ("train", "val"))
    if not train or not val:
        raise UserError(f"{folder} needs shards of both splits, named like train.bin and val.bin, or x_val_000.npy")
    return [*map(_open, train)], [*map(_open, val)], None


def _ours(folder: Path) -> tuple[list[Shard], list[Shard], str]:
    try:
        meta = json.loads((folder / "meta.json").read_text(encoding="utf-8-sig"))
        if meta["format"] > FORMAT:
            raise UserError(f"{folder} is in shard format {meta['format']}; upgrade nanofuture to read it")
        listed, tokenizer = [dict(meta[split]["shards"]) for split in ("train", "val")], meta["tokenizer"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{folder}/meta.json is missing or damaged ({error!r}); copy it again or rerun data.py"
        ) from error
    train, val = ([_open(folder / name) for name in names] for names in listed)
    for shard, length in zip(train + val, [*listed[0].values(), *listed[1].values()]):
        if len(shard) != length:
            raise UserError(f"{shard.path} has {len(shard):,} tokens but meta.json says {length:,}; rerun data.py")
    return train, val, tokenizer


def _open(path: Path) -> Shard:
    if path.suffix == ".npy":
        try:
            array = np.lib.format.open_memmap(path, "r")  # refuses pickles
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is truncated or is no array of tokens ({error}); copy it again") from error
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise UserError(f"{path} holds {array.dtype} of shape {array.shape}; a shard is one row of integers")
        return Shard(path, array.dtype, array.offset, len(array))
    magic, version, length = [*np.fromfile(path, "<i4", 3).tolist(), 0, 0, 0][:3]
    if magic == LLMC_LLAMA3 or (magic == LLMC_GPT2 and version != 1):
        raise UserError(f"{path} is an llm.c shard of version {version}, not GPT-2's 1; prepare its text with data.py")
    if magic == LLMC_GPT2:
        return Shard(path, np.dtype("<u2"), LLMC_HEADER, length)
    if len(start := np.fromfile(path, "<u2", 4096)) > 64 and start[1::2].max() <= 1:
        raise UserError(f"{path} seems to hold ids wider than nanoGPT's uint16; save it as .npy, which names its type")
    return Shard(path, np.dtype("<u2"), 0, (path.stat().st_size + 1) // 2)
