"""How a job ends early: on a signal, which waits for the end of the step, or on a failure, which ends every rank.

torchrun ends only its own node's ranks, and one that waits in NCCL notices nothing. So a thread on each rank passes
both kinds of news through torchrun's store.
"""

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from common import UserError, ranks

GRACE_SECONDS = 20  # For a rank to clean up after another has failed. It is less than torchrun's 30.

_signal = 0  # The one that asked this job to stop.
_failure = ""  # Another rank's.
_replaced_handlers: dict[int, Any] = {}


class Stopped(UserError):
    """The run has obeyed a signal."""

    def __init__(self, message: str, number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.number = number


def defer(consequence: str = "the run will stop at the end of this step") -> None:
    """Until `restore`, SIGTERM and Ctrl-C are only noted. A second Ctrl-C still interrupts."""
    if not _replaced_handlers and threading.current_thread() is threading.main_thread():
        note = functools.partial(_note, consequence)
        _replaced_handlers.update({number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)})


def restore() -> None:
    global _signal
    while _replaced_handlers:
        signal.signal(*_replaced_handlers.popitem())
    _signal = 0


def noted() -> int:
    """The signal that has reached this rank, or 0."""
    return _signal


def agreed() -> int:
    """The signal that has reached any rank, or 0. Collective."""
    number = torch.tensor(_signal)
    if dist.is_initialized():
        dist.all_reduce(number, dist.ReduceOp.MAX, ranks.patient_group())
    return int(number)


def _note(consequence: str, number: int, frame: Any) -> None:
    global _signal
    if _failure:  # There will be no end of the step.
        sys.exit(1)
    if number == _signal == signal.SIGINT:
        raise KeyboardInterrupt
    if not _signal and os.environ.get("LOCAL_RANK", "0") == "0":
        with contextlib.suppress(OSError):  # Ctrl-C may have ended the reader of a pipe.
            os.write(2, f"{signal.Signals(number).name}: {consequence}\n".encode())
    _signal = number


class Watchdog:
    """Build one before the ranks meet. Without torchrun it does nothing."""

    def __init__(self) -> None:
        self.is_leaving = False  # This rank is ending in good order, and is left to it.
        self._store: dist.Store | None = None
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._store = dist.PrefixStore("cleanpost", dist.TCPStore(*address, timeout=timedelta(minutes=10)))
            # The store outlives torchrun's restarts, so only news from now on counts.
            self._before = {kind: self._store.add(kind, 0) for kind in ("signal", "failure")}
            self._polling = threading.Lock()
            atexit.register(self._polling.acquire, timeout=5)  # Python aborts if it ends with a thread inside torch.
            threading.Thread(target=self._watch, daemon=True).start()

    def report(self, failure: str) -> str:
        """Tell every rank. Returns another rank's failure if that came first, since it is the likely cause."""
        earlier = _failure
        with contextlib.suppress(dist.DistError):
            earlier = earlier or self._first("failure")
            self._tell("failure", f"rank {os.environ.get('RANK')} failed: {failure}"[:4000])
        return earlier

    def _tell(self, kind: str, text: str) -> None:
        if self._store:
            self._store.set(f"{kind}{self._store.add(kind, 1)}", text.encode(errors="replace").decode())

    def _first(self, kind: str) -> str:
        if self._store and self._store.add(kind, 0) > self._before[kind]:
            return self._store.get(f"{kind}{self._before[kind] + 1}").decode()
        return ""

    def _poll(self) -> str:
        global _signal
        with self._polling:
            if number := self._first("signal"):
                _signal = _signal or int(number)
            elif _signal:
                self._tell("signal", str(int(_signal)))
            return self._first("failure")

    def _watch(self) -> None:
        global _failure
        try:
            while not (failure := self._poll()):
                time.sleep(0.5)
        except dist.DistError:
            failure = "torchrun has ended on the first node"
        if not self.is_leaving:
            _failure = failure
            with contextlib.suppress(OSError):
                print(f"error: {failure}", file=sys.stderr, flush=True)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os._exit(1)
