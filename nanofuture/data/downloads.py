"""The corpora that data.py can download by name."""

import fnmatch
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from nanofuture.base.console import need
from nanofuture.data.sources import Document, read_documents
from nanofuture.data.tokenizer import Tokenizer
from nanofuture.flags import UserError

# Rough, from each corpus's own description: its tokens at about 4 bytes each, and the bytes to download.
SIZES = {
    "tinyshakespeare": (3e5, 1.1e6),
    "tinystories": (5e8, 1e9),
    "fineweb-edu": (1e11, 2.9e11),
    "codeparrot": (1.3e10, 1.3e10),
    "climbmix": (4e11, 6e11),
}
HEAD = 10_000  # documents; validation comes from the first files, as many as hold this many
Reader = Callable[[], Iterator[Document]]  # one file's documents; the first call fetches it


def from_the_web(url: str, file: Path) -> Iterator[Document]:
    if not file.exists():
        with _downloading(url), urllib.request.urlopen(url, timeout=60) as response:
            file.write_bytes(response.read())
    return read_documents([file])


def from_the_hub(repo: str, pattern: str, field: str) -> dict[str, Reader]:
    need("data", "huggingface_hub")
    import huggingface_hub as hub

    def read(file: str) -> Iterator[Document]:
        with _downloading(repo):
            path = Path(hub.hf_hub_download(repo, file, repo_type="dataset"))
        return read_documents([path], [field])

    with _downloading(repo):
        files = sorted(fnmatch.filter(hub.list_repo_files(repo, repo_type="dataset"), pattern))
    return {f"{repo}/{file}": partial(read, file) for file in files}


def head_length(readers: list[Reader]) -> int:
    """How many files validation is drawn from. Since it needs no more than these, --max-tokens caps the download."""
    count = 0
    for files, read in enumerate(readers[:-1], 1):
        for _ in read():
            if (count := count + 1) >= HEAD:
                return files
    return len(readers)


def size_of(name: str, tokenizer: Tokenizer, max_tokens: float) -> str:
    tokens, download = SIZES[name]
    tokens *= 4 if tokenizer.name == "bytes" else 1
    fraction = min(max_tokens / tokens, 1)

    def cost(fraction: float) -> str:
        shards = fraction * tokens * tokenizer.dtype.itemsize
        return f"{_size(fraction * download)} to download and {_size(shards)} of shards"

    whole = f"{name} is about {tokens:,.0f} tokens: {cost(1)}"
    if fraction < 1:
        return f"{whole}. With this --max-tokens, about {cost(fraction)}, but files are fetched whole"
    return whole + (". To take less, pass --max-tokens" if download >= 1e9 else "")


def _size(n: float) -> str:
    return f"{n / 1e9:,.0f} GB" if n >= 1e9 else f"{max(n / 1e6, 1):.0f} MB"


@contextmanager
def _downloading(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each HTTP library has exceptions of its own
        way_out = "run the same command again to go on, or fetch its files and pass them instead"
        raise UserError(f"cannot download {what} ({error}); {way_out}") from error
