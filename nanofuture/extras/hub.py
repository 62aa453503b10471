"""Files of a Hugging Face model, from a folder or from the Hub, and the tokenizer among them. None of them is run."""

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from nanofuture.base.console import need
from nanofuture.base.disk import write_atomically
from nanofuture.data.tokenizer import is_hub_name, kept_in
from nanofuture.flags import UserError

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json",
    "chat_template.jinja",
)  # fmt: skip
# Byte-level BPE writes each byte as one printable character: itself if it is one, and otherwise one from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
LETTERS = {byte: chr(byte) for byte in _PRINTABLE} | {byte: chr(256 + i) for i, byte in enumerate(_OTHERS)}


def fetched(name: str, files: tuple[str, ...]) -> Path:
    """The folder that holds those of `files` which the model has. Only they are downloaded, and only once."""
    return _downloaded(name, files) if is_hub_name(name) else Path(name)


@functools.cache
def _downloaded(name: str, files: tuple[str, ...]) -> Path:
    need("pretrained", "huggingface_hub")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[*files]))
    except Exception as error:  # each version of the library has errors of its own
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} is no folder here, and cannot be downloaded from the Hub ({cause:.300})") from error


def settings_in(name: str | Path, text: bytes) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise UserError(f"{name} is damaged ({error}); copy it again") from error


class ModelTokenizer:
    """What a model's tokenizer.json defines. `files` are the contents of TOKENIZER_FILES."""

    def __init__(self, files: dict[str, bytes]) -> None:
        need("pretrained", "tokenizers")
        self.files = files
        self.identity = "sha256 " + hashlib.sha256(files["tokenizer.json"]).hexdigest()[:16]
        self.for_data = self._backend()
        self.for_data.encode_special_tokens = True  # which means: as ordinary text
        self.size = max(self.for_data.get_vocab().values()) + 1
        marked = self.for_data.encode("a")
        self.start: list[int] = marked.ids[: marked.sequence_ids.index(0)] if 0 in marked.sequence_ids else []
        end = (self._settings("special_tokens_map.json") | self._settings("tokenizer_config.json")).get("eos_token")
        self.eot: int = self.for_data.token_to_id(end["content"] if isinstance(end, dict) else end or "")
        if self.eot is None:
            raise UserError("its tokenizer_config.json names no eos_token that is in the vocabulary")

    def _settings(self, file: str) -> dict[str, Any]:
        return settings_in(f"its {file}", self.files.get(file, b"{}"))

    def _backend(self) -> Any:
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].decode("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"its tokenizer.json is damaged ({error}); copy it again") from error
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def for_prompts(self) -> Any:
        """As in transformers, a special token that is spelled out counts as that token. Chat prompts need this."""
        return self._backend()

    def encode(self, text: str, prompt: bool = False) -> np.ndarray:
        backend = self.for_prompts if prompt else self.for_data
        return np.array(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.uint32)

    @functools.cached_property
    def vocabulary(self) -> dict[int, bytes]:
        backend, bytes_of = self.for_data, {letter: byte for byte, letter in LETTERS.items()}
        byte_level = '"ByteLevel"' in json.dumps(self._settings("tokenizer.json").get("decoder"))
        added = backend.get_added_tokens_decoder()

        def spelled(token: str, i: int) -> bytes:
            if i in added:
                return token.encode()
            if byte_level and bytes_of.keys() >= set(token):
                return bytes(bytes_of[letter] for letter in token)
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                return bytes.fromhex(token[3:5])
            return backend.decode([i, i])[len(backend.decode([i])) :].encode()  # a first token loses its space

        never = {self.eot, *(self._settings("generation_config.json").get("suppress_tokens") or ())}
        return {i: spelled(token, i) for token, i in backend.get_vocab().items() if i not in never}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            write_atomically(folder / name, lambda file: file.write(text))  # noqa: B023


def has_tokenizer(name: str) -> bool:
    return (fetched(name, TOKENIZER_FILES) / "tokenizer.json").is_file()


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
