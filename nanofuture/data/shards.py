"""Token files on disk: ours, and nanoGPT's, llm.c's, modded-nanogpt's and build-nanogpt's, read in place."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nanofuture import UserError
from nanofuture.base.disk import write_atomically
from nanofuture.data.tokenizer import kept_in

FORMAT = 1
UNFINISHED = "UNFINISHED"  # data.py's record of its progress: the first file that it writes, the last it removes
SHARD_TOKENS = 10**8
LLMC_GPT2, LLMC_LLAMA3, LLMC_HEADER = 20240520, 20240801, 1024  # the header is 256 int32: magic, version, tokens


class Shard:
    """Opened for each read and not kept open, so neither memory nor open files grow with the corpus."""

    def __init__(self, path: Path, dtype: np.dtype, offset: int, length: int) -> None:
        self.path, self.dtype, self.offset, self.length = path, dtype, offset, length
        with path.open("rb") as file:
            self.version = _version(file)
        found, expected = self.version[0], offset + length * dtype.itemsize
        if found != expected:
            raise UserError(f"{path} is truncated or damaged: {found:,} bytes, not {expected:,}; copy it again")

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.length)
        way_out = "since it was opened; put the same shards back, and resume or run the command again"
        try:
            with self.path.open("rb") as file:  # not mapped: a mapped file that shrinks kills the process
                file.seek(self.offset + start * self.dtype.itemsize)
                tokens = file.read((stop - start) * self.dtype.itemsize)
                version = _version(file)  # after the read, so that it covers a change during it
        except OSError as error:
            raise UserError(f"{self.path} has become unreadable ({error.strerror}) {way_out}") from error
        if version != self.version:
            raise UserError(f"{self.path} has changed {way_out}")
        return np.frombuffer(tokens, self.dtype)


def _version(file: BinaryIO) -> tuple[int, int, int]:
    """Size, time and a checksum of the start, for a copy can keep its time. Inodes vary on some network drives."""
    file.seek(0)
    start, status = file.read(4096), os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, zlib.crc32(start)


class ShardWriter:
    """Saves one split's tokens as numbered .npy files. Starts anew, or from what `state` gave earlier."""

    def __init__(self, folder: Path, split: str, dtype: np.dtype, state: dict[str, Any] | None = None) -> None:
        self.folder, self.split, self.dtype = folder, split, dtype
        self.shards: dict[str, int] = dict(state["shards"]) if state else {}
        self.tokens, self.bytes = sum(self.shards.values()), state["bytes"] if state else 0
        self.last = bytearray()  # the shard that is not yet full
        for name, length in self.shards.items():
            try:
                ids = np.load(folder / name, mmap_mode="r")[:length].reshape(length)
            except (OSError, ValueError, EOFError) as error:
                raise UserError(f"{folder / name} is missing or truncated; delete {folder} and start again") from error
            if length < SHARD_TOKENS:
                self.last += ids.data
        for path in folder.glob(f"{split}-*.npy"):
            if path.name not in self.shards:
                path.unlink()

    def write(self, tokens: np.ndarray) -> None:
        while len(tokens):
            room = SHARD_TOKENS - self.tokens % SHARD_TOKENS
            part, tokens = tokens[:room], tokens[room:]
            self.last += part.astype(self.dtype, copy=False).data
            self.tokens += len(part)
            if len(part) == room:
                self.state()
                self.last = bytearray()

    def state(self) -> dict[str, Any]:
        """What has been written, once all of it is safely on the disk."""
        if self.last:
            name = f"{self.split}-{(self.tokens - 1) // SHARD_TOKENS:05d}.npy"
            ids = np.frombuffer(self.last, self.dtype)
            write_atomically(self.folder / name, lambda file: np.save(file, ids))
            self.shards[name] = len(ids)
        return {"tokens": self.tokens, "bytes": self.bytes, "shards": dict(self.shards)}


def write_meta(folder: Path, tokenizer: str, writers: list[ShardWriter], **sources: list[str]) -> None:
    meta = {"format": FORMAT, "tokenizer": tokenizer, "dtype": writers[0].dtype.name, **sources}
    meta |= {writer.split: writer.state() for writer in writers}
    write_atomically(folder / "meta.json", lambda file: file.write(json.dumps(meta, indent=2).encode()))


def open_shards(folder: Path) -> tuple[list[Shard], list[Shard], str | None] | None:
    """The training and validation shards and, if recorded, their tokenizer. None if the folder holds no shards."""
    if (folder / UNFINISHED).exists():
        raise UserError(f"the preparation of {folder} did not finish; run the same data.py command to go on")
    if (folder / "meta.pkl").exists():  # never unpickled: that would run whatever it holds
        raise UserError(f"{folder} is a character-level nanoGPT folder; pass its text: --data {folder}/input.txt")
    files = sorted(f for f in folder.iterdir() if f.suffix in (".npy", ".bin") and not f.name.startswith("."))
    if any(re.fullmatch(r"(train|val)-\d{5,}\.npy", f.name) for f in files):
        return _ours(folder)
    train, val = ([f for f in files if split in f.stem.split("_")] for split in ("train", "val"))
    if not train and not val:
        return None
    if not train or not val:
        raise UserError(
            f"{(train + val)[0]} is named like a shard, but {folder} needs shards of both splits, such as train.bin "
            "and val.bin; add the other, or move this one out if the folder is meant as text"
        )
    return [*map(_open, train)], [*map(_open, val)], None


def _ours(folder: Path) -> tuple[list[Shard], list[Shard], str]:
    try:
        meta = json.loads((folder / "meta.json").read_text(encoding="utf-8-sig"))
        if meta["format"] > FORMAT:
            raise UserError(f"{folder} is in shard format {meta['format']}; upgrade nanofuture to read it")
        listed, tokenizer = [dict(meta[split]["shards"]) for split in ("train", "val")], meta["tokenizer"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder}/meta.json is missing or damaged ({error!r}); rerun data.py") from error
    train, val = ([_open(folder / name) for name in names] for names in listed)
    for shard, length in zip(train + val, [*listed[0].values(), *listed[1].values()]):
        if len(shard) != length:
            raise UserError(f"{shard.path} has {len(shard):,} tokens but meta.json says {length:,}; rerun data.py")
    return train, val, kept_in(folder) or tokenizer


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
