"""Text to token ids and back: raw bytes, a tiktoken encoding, a pretrained model's tokenizer, or a task's tokens."""

import codecs
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from nanofuture import UserError

KEPT = "tokenizer"  # the folder in which a run or shards keep their copy of a model's tokenizer
END_OF_TEXT = "<|endoftext|>"
# An export pads with this token, in place of a byte that no UTF-8 text holds.
PADDING = PAD, PAD_BYTE = b"<|pad|>", b"\xff"
PIECE = 2**17  # characters encoded at once; tiktoken's regex overflows its stack on runs of about a million
# No tiktoken pattern joins a word to the space after it, or a letter to the newline after it.
_LAST_BOUNDARY = re.compile(r".*(?:\S(?= )|[^\W_](?=\n))", re.DOTALL)
Name = str | list[str] | None  # a list is a task's own tokens, so that a run opens without its task


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """One text, cut again into short pieces that tokenise as the whole would, unless a piece has no word boundary."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > PIECE:
            boundary = _LAST_BOUNDARY.match(text, start, start + PIECE)
            end = boundary.end() if boundary else start + PIECE
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


class Tokenizer:
    def __init__(self, name: Name) -> None:
        self.name: Any = (name := name or "bytes")
        self.encoding: tiktoken.Encoding | None = None
        self.model: Any = None  # a pretrained model's tokenizer
        self.eot, self.size = 256, 257
        self.start: list[int] = []  # what some models expect before a document
        self.words: dict[str, int] = {}
        if not isinstance(name, str):
            self.words = {word: i for i, word in enumerate(name)}
            self.eot, self.size = len(self.words), len(self.words) + 1
            self._lengths = sorted(set(map(len, self.words)), reverse=True)
        elif _is_a_models(name):
            from nanofuture.extras.hub import tokenizer_of

            self.model = tokenizer_of(name)
            self.eot, self.size, self.start = self.model.eot, self.model.size, self.model.start
        elif name != "bytes":
            self.encoding = _encoding(name)
            self.eot, self.size = self.encoding.eot_token, self.encoding.n_vocab
        self.ends: frozenset[int] = self.model.ends if self.model else frozenset([self.eot])  # each stops a sample
        self.identity: Any = self.model.identity if self.model else name  # the same wherever its files are
        if self.words:
            digest = hashlib.sha256(json.dumps(name).encode()).hexdigest()[:16]
            self.identity = f"{len(self.words)} tokens of a task, {digest}"
        # A GPU's matrix products are quickest at a multiple of 128.
        self.padded_size = self.size if name == "bytes" or self.words else -(-self.size // 128) * 128
        self.dtype = np.dtype(np.uint16 if self.size <= 2**16 else np.uint32)
        self.separator = np.array([self.eot], self.dtype)  # follows each document

    def encode(self, text: str) -> np.ndarray:
        """With no start token. A model's special tokens are read as such; elsewhere <|endoftext|> stays text."""
        if self.model:
            return self.model.encode(text)
        if self.words:
            return np.array([*self._longest_first(text)], self.dtype)
        if self.encoding is None:
            return np.frombuffer(text.encode(), np.uint8)
        if len(text) > PIECE:
            return np.concatenate([self.encode(piece) for piece in pieces([text])])
        return self.encoding.encode_to_numpy(text, disallowed_special=())

    def encode_prompt(self, text: str) -> list[int]:
        """The start of a document: with the model's start token, unless the text spells that out."""
        ids = self.encode(text).tolist()
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def encode_piece(self, text: str, opens: bool, closes: bool) -> np.ndarray:
        """Part of a document. `separator` will follow one that closes it, so its own end-of-text is dropped."""
        if not self.model:
            return self.encode(text)
        ids = np.array(self.encode_prompt(text), self.dtype) if opens else self.model.encode_rest(text)
        return ids[:-1] if closes and ids[-1:].tolist() == [self.eot] else ids

    def encode_answer(self, prompt: str, answer: str) -> tuple[list[int], int]:
        """An answer's ids, and the token that ends it. They follow the prompt's own ids, which a sample starts from."""
        if not self.model:
            return self.encode(answer).tolist(), self.eot
        answer, end = self.without_end(answer)
        before, whole = self.encode(prompt), self.encode(prompt + answer)
        keeps_the_prompt = np.array_equal(whole[: len(before)], before)
        return (whole[len(before) :] if keeps_the_prompt else self.model.encode_rest(answer)).tolist(), end

    def without_end(self, answer: str) -> tuple[str, int]:
        """An answer may spell out the token that ends it. Otherwise that is end-of-text."""
        for end in self.ends if self.model else ():
            if answer.rstrip().endswith(spelled := self.model.spelled(end)):
                return answer.rstrip().removesuffix(spelled), end
        return answer, self.eot

    def require_template(self) -> None:
        if not (self.model and self.model.auto.chat_template):
            raise UserError(
                f"chats need a chat template, and the tokenizer {self.name!s:.200} has none; "
                "use an instruction-tuned model, or write each conversation as one string"
            )

    def encode_request(self, text: str) -> list[int]:
        """A user's turn in the model's template, up to where the reply begins. The template writes any start token."""
        self.require_template()
        return self.encode(self.model.rendered([{"role": "user", "content": text}], reply_next=True)).tolist()

    def _longest_first(self, text: str) -> Iterator[int]:
        start = 0
        while start < len(text):
            word = next(filter(self.words.__contains__, (text[start : start + n] for n in self._lengths)), None)
            if word is None:
                raise UserError(f"the task's vocabulary has no token for the start of {text[start:]!r:.40}")
            yield self.words[word]
            start += len(word)

    @functools.cached_property
    def vocabulary(self) -> dict[int, bytes]:
        """The ids that stand for text. The rest are special tokens and gaps."""
        if self.model:
            return self.model.vocabulary
        if self.words:
            return {i: word.encode() for word, i in self.words.items()}
        if self.encoding is None:
            return {i: bytes([i]) for i in range(256)}
        return {self.encoding.encode_single_token(text): text for text in self.encoding.token_byte_values()}

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Each id's length in bytes. End-of-text counts as one, like any other separator."""
        return np.array([len(self.vocabulary.get(i, b" ")) for i in range(self.size)])

    @functools.cached_property
    def alphabetical(self) -> list[tuple[bytes, int]]:
        return sorted((text, i) for i, text in self.vocabulary.items() if i not in self.ends)

    def shares_ids_with(self, name: Name) -> bool:
        """Names may differ, as an export's does from that of the tokenizer that it was made from."""
        if name == self.name:
            return True
        other = Tokenizer(name)
        differing = self.vocabulary.items() ^ other.vocabulary.items()
        return self.eot == other.eot and all(text in PADDING for _, text in differing)

    def version(self) -> str:
        """The name and, since a model's files can change under it, their digest."""
        return f"{self.name}, whose files had the digest {self.model.digest}" if self.model else str(self.name)

    def keep_in(self, folder: Path) -> None:
        """A model's tokenizer is copied, so that the folder opens with no network, and after the model has gone."""
        if self.model:
            self.model.save(folder / KEPT)

    def unusable(self, vocab_size: int) -> list[int]:
        """The ids that a model has logits for but must never emit."""
        return [i for i in range(vocab_size) if i not in self.vocabulary and i not in self.ends]

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text that each id completes, then what was left over. A character split across ids comes out whole."""
        return self.stream_bytes(self.vocabulary.get(int(i), b"") for i in ids)

    @staticmethod
    def stream_bytes(parts: Iterable[bytes]) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for part in parts:
            yield decoder.decode(part)
        yield decoder.decode(b"", final=True)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.stream(ids))


def kept_in(folder: Path) -> str | None:
    return str(folder / KEPT) if (folder / KEPT / "tokenizer.json").is_file() else None


def is_hub_name(name: str) -> bool:
    """OWNER/MODEL, unless it could be a mistyped path: that must not be sent to the Hub."""
    owner = name.partition("/")[0]
    is_a_path = owner == "runs" or name.endswith(".pt") or os.path.exists(owner)
    return bool(re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name)) and not is_a_path


def _is_a_models(name: str) -> bool:
    if name == "bytes" or name in tiktoken.list_encoding_names():
        return False
    return Path(name).is_dir() or is_hub_name(name)


def _encoding(name: str) -> tiktoken.Encoding:
    if name not in (names := tiktoken.list_encoding_names()):
        raise UserError(f"no tokenizer is named {name!r}; choose a model's folder, bytes, {', '.join(names)}")
    try:
        return tiktoken.get_encoding(name)
    except OSError as error:
        raise UserError(
            f"tiktoken has no cached {name} and cannot download it; set TIKTOKEN_CACHE_DIR, run "
            f"python -c \"import tiktoken; tiktoken.get_encoding('{name}')\" where there is a network "
            "and copy that folder here, or use --tokenizer bytes"
        ) from error
