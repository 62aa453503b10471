"""A Hugging Face model's files, from a folder or the Hub, and its tokenizer. None of the model's own code is run."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nanofuture import UserError
from nanofuture.base.console import need
from nanofuture.base.disk import write_atomically
from nanofuture.data.tokenizer import is_hub_name, kept_in

TOKENIZER_FILES = (  # config.json is among them, since it may decide the tokenizer's class and its end tokens
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    "generation_config.json", "config.json",
)  # fmt: skip
# Llama 3.2's template writes today's date, so a run could not resume tomorrow. This is the date in Llama 3.1's.
TEMPLATE_DATE = "26 Jul 2024"


def fetched(name: str, files: tuple[str, ...]) -> Path:
    """The folder that holds those of `files` which the model has. Only they are downloaded, and only once."""
    return _downloaded(name, files) if is_hub_name(name) else Path(name)


@functools.cache
def _downloaded(name: str, files: tuple[str, ...]) -> Path:
    need("pretrained", "huggingface_hub")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        return Path(snapshot_download(name, allow_patterns=[*files]))
    except GatedRepoError as error:
        raise UserError(f"{name} is gated; accept its licence on its Hub page, then run: hf auth login") from error
    except RepositoryNotFoundError as error:
        raise UserError(
            f"{name} is no folder here and no public model on the Hub; check its spelling, "
            "or if it is private or gated, get access and run: hf auth login"
        ) from error
    except Exception as error:  # each version of the library has errors of its own
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is no folder here, and cannot be downloaded from the Hub ({cause:.300})") from error


@contextmanager
def reading(what: str | Path) -> Iterator[None]:
    """transformers reports at length, and raises errors of many kinds for files that it cannot read."""
    need("pretrained", "transformers")
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise UserError(f"transformers cannot read {what} ({' '.join(str(error).split()):.300})") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


class ModelTokenizer:
    """A model's `AutoTokenizer`. `files` are the contents of TOKENIZER_FILES."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self.identity = "sha256 " + hashlib.sha256(files["tokenizer.json"]).hexdigest()[:16]
        self.digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
        self.byte_level = '"ByteLevel"' in json.dumps(self.settings("tokenizer.json").get("decoder"))
        settings = {name: self.settings(name) for name in TOKENIZER_FILES[1:] if name.endswith(".json")}
        self.config, self.generation = settings["config.json"], settings["generation_config.json"]
        with reading("its tokenizer"), TemporaryDirectory() as folder:  # as a run's copy will be read
            from transformers import AutoTokenizer

            self.save(Path(folder))
            self.auto = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self.auto.backend_tokenizer  # which threads can share
        self.backend.no_truncation()
        self.backend.no_padding()
        # A token that was added later, such as for padding, may have no embedding.
        self.size = min(max(self.backend.get_vocab().values()) + 1, self.config.get("vocab_size") or 2**32)
        self.special = {i for i, token in self.backend.get_added_tokens_decoder().items() if token.special}
        marked = self.backend.encode("a")
        self.start: list[int] = marked.ids[: marked.sequence_ids.index(0)] if 0 in marked.sequence_ids else []
        self.eot: int = self.auto.eos_token_id
        if self.eot is None or self.eot >= self.size:
            raise UserError("its tokenizer_config.json names no eos_token that is in the vocabulary")
        self.turn_end = self._turn_end()
        listed = np.ravel([(self.generation or self.config).get("eos_token_id")]).tolist()
        self.ends = frozenset(i for i in (self.eot, self.turn_end, *listed) if i is not None and 0 <= i < self.size)

    def settings(self, file: str) -> dict[str, Any]:
        try:
            return {**json.loads(self.files.get(file, b"{}"))}
        except (ValueError, TypeError) as error:
            raise UserError(f"its {file} is damaged ({error}); copy it again") from error

    def encode(self, text: str) -> np.ndarray:
        ids = np.array(self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.uint32)
        if ids.max(initial=0) >= self.size:
            raise UserError(f"the text holds the token {self.spelled(ids.max())}, which the model has no embedding for")
        return ids

    def encode_rest(self, text: str) -> np.ndarray:
        """Text that goes on from other text. Llama 2's tokenizer would put a space before it, but not after a line."""
        line = self.encode("\n")
        after = self.encode("\n" + text) if len(line) > 1 else line[:0]
        return after[len(line) :] if len(after) and np.array_equal(after[: len(line)], line) else self.encode(text)

    def spelled(self, token: int) -> str:
        return self.backend.id_to_token(token)

    def rendered(self, messages: list[dict[str, Any]], reply_next: bool = False, tools: Any = None) -> str:
        options = dict(tools=tools, add_generation_prompt=reply_next, date_string=TEMPLATE_DATE)
        try:
            return self.auto.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template may raise anything
            raise UserError(f"the model's chat template refuses this chat ({error!s:.200})") from error

    def _turn_end(self) -> int | None:
        """The special token with which the template closes a reply. A base model does not list it as an end."""
        with suppress(UserError):
            chat = self.rendered([{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}])
            return next((i for i in self.encode(chat.partition("REPLY")[2]).tolist() if i in self.special), None)
        return None

    @functools.cached_property
    def vocabulary(self) -> dict[int, bytes]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode  # byte-level BPE's letter for each byte

        backend, bytes_of = self.backend, {letter: byte for byte, letter in bytes_to_unicode().items()}
        added = backend.get_added_tokens_decoder()

        def as_bytes(token: str, i: int) -> bytes:
            if i in added:
                return token.encode()
            if self.byte_level and bytes_of.keys() >= set(token):
                return bytes(bytes_of[letter] for letter in token)
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            return backend.decode([i, i])[len(backend.decode([i])) :].encode()  # a first token loses its space

        never = {self.eot, *(self.generation.get("suppress_tokens") or ())}
        return {i: as_bytes(token, i) for token, i in backend.get_vocab().items() if i not in never and i < self.size}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name in sorted(self.files, key=lambda name: name == "tokenizer.json"):  # last, as it marks the copy whole
            write_atomically(folder / name, lambda file: file.write(self.files[name]))  # noqa: B023


def tokenizer_of(name: str) -> ModelTokenizer:
    """Of a model, or the one that a run or a folder of shards keeps."""
    folder = fetched(name, TOKENIZER_FILES)
    folder = Path(kept_in(folder) or folder)
    if not (folder / "tokenizer.json").is_file():
        raise UserError(f"{name} has no tokenizer.json; save the model's tokenizer there, or name one with --tokenizer")
    files = tuple((file, (folder / file).read_bytes()) for file in TOKENIZER_FILES if (folder / file).is_file())
    try:
        return _parsed(files)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error


@functools.lru_cache(maxsize=4)
def _parsed(files: tuple[tuple[str, bytes], ...]) -> ModelTokenizer:
    return ModelTokenizer(dict(files))
