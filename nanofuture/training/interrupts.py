"""Whatever asks a run to stop is only noted, so that the step under way can finish and be saved."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

SIGPIPE = 13  # Windows has no name for it


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives the signals so far: Ctrl-C, SIGTERM, a closed terminal, or the death of a pipe's reader."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    kinds = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means to go on
        kinds.append(signal.SIGHUP)
    before = {kind: signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds}
    out, err = (_Outlet(stream, received) for stream in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):  # type: ignore[type-var]
            yield received
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)


class _Outlet:
    """A stream whose failure cannot cut a step short. What is written to it afterwards is dropped."""

    def __init__(self, stream: Any, received: list[int]) -> None:
        self.stream, self.received = stream, received

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self.stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda: self.stream.flush())

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                self.received.append(SIGPIPE)
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
