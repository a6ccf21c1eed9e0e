"""What every kind of sandbox that lasts for an episode offers."""

import asyncio
import io
import shlex
import tarfile
import time
from pathlib import Path
from typing import ClassVar

from common import UserError
from envs import dockerfile
from envs.errors import (
    AgentEnvironmentTimeoutError,
    EnvironmentStartError,
    EnvironmentStartTimeoutError,
    SandboxBrokenError,
    SandboxError,
)
from envs.sandbox.command import Outcome
from envs.tasks import Task

OUTPUT_BYTES = 2**23  # Of one command. What follows is cut off.
CONTROL = "/.ctl"  # A mount of its own, which has room when the sandbox's disk is full.
INSTALL_TMUX = (
    "command -v tmux || (apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y tmux)"
    " || dnf install -y tmux || yum install -y tmux || apk add bash coreutils tmux"
)


class Sandbox:
    """One task's environment, behind `start`, `exec`, `upload` and `stop`. Always call `stop`, whatever `start` did.

    `kind` is local, docker, podman or harbor:TYPE. A sandbox that is `patience` seconds late with an answer has hung.
    """

    provides: ClassVar[tuple[str, ...]] = ()  # Of a task's `needs`.

    def __init__(self, task: Task, kind: str, patience: float) -> None:
        self.task = task
        self.kind = kind
        self.patience = patience
        self.workdir = task.workdir or "."
        self.variables = task.variables

    def check_host(self) -> None:
        """Refuse, with the remedy, unless this machine can run such sandboxes."""

    def check_task(self) -> None:
        """Refuse, by name, what the task needs and would not get."""
        user = dockerfile.final_user(self.task.folder / "environment/Dockerfile")
        needs = {*self.task.needs, *([] if user in ("root", "0") else ["other users"])}
        if lacking := sorted(needs - {*self.provides}):
            raise UserError(f"--sandbox {self.kind} cannot provide {' or '.join(lacking)}")

    async def start(self) -> None:
        try:
            async with asyncio.timeout(self.task.start_seconds):
                await self._open()
                await self._wait_until_healthy()
        except TimeoutError as error:
            raise EnvironmentStartTimeoutError(f"not started after {self.task.start_seconds:g} s") from error
        except EnvironmentStartError:
            raise
        except SandboxError as error:  # No agent has acted yet, so this is never its fault.
            raise EnvironmentStartError(str(error)) from error.__cause__

    async def exec(
        self, command: str, seconds: float | None = None, stdin: bytes = b"", variables: dict[str, str] | None = None
    ) -> Outcome:
        """Run a bash command in the task's working folder. Its errors are mixed into `stdout`.

        After `seconds` it is killed. A command that is given none is expected to be quick.
        """
        assignments = shlex.join(f"{name}={value}" for name, value in (self.variables | (variables or {})).items())
        limited = f"exec timeout -s KILL {seconds:g} bash -c {shlex.quote(command)}" if seconds else command
        script = f"cd {shlex.quote(self.workdir)} 2>/dev/null; {assignments and f'export {assignments};'} {limited}"
        began = time.monotonic()
        longest = (seconds or 0) + self.patience
        try:
            async with asyncio.timeout(longest):  # Python 3.11's wait_for loses a cancellation that meets the answer.
                code, output = await self._call(script, stdin, longest)
        except TimeoutError as error:
            raise AgentEnvironmentTimeoutError(f"no answer from the sandbox in {longest:g} s") from error
        is_late = seconds and code in (124, 137) and time.monotonic() - began >= seconds
        return Outcome(None, output, b"", "time") if is_late else Outcome(code, output, b"")

    async def upload(self, folder: Path, target: str) -> None:
        """Make `target` a copy of a folder, whatever was there."""
        archive = await asyncio.to_thread(_tar, folder)
        to = shlex.quote(target)
        unpack = f"rm -rf {to} && mkdir -p {to} && tar -x --no-same-owner -C {to}"
        if (outcome := await self.exec(unpack, stdin=archive)).exit_code != 0:
            raise SandboxBrokenError(f"cannot write {target}: {last_words(outcome.stdout)}")

    async def stop(self) -> None:
        """If this is cancelled, it finishes first: a cloud sandbox would otherwise run on."""
        closing = asyncio.ensure_future(self._close())
        try:
            await asyncio.shield(closing)
        finally:
            await closing

    async def _open(self) -> None:
        raise NotImplementedError

    async def _close(self) -> None:
        raise NotImplementedError

    async def _call(self, script: str, stdin: bytes, seconds: float) -> tuple[int, bytes]:
        raise NotImplementedError

    async def _wait_until_healthy(self) -> None:
        health = self.task.healthcheck
        began = time.monotonic()
        failures = 0
        while health["command"]:
            outcome = await self.exec(health["command"], health["timeout_sec"])
            if outcome.exit_code == 0:
                return
            is_early = time.monotonic() - began < health["start_period_sec"]
            if not is_early:
                failures += 1
            if failures >= max(1, health["retries"]):
                raise EnvironmentStartError(f"the health check failed: {last_words(outcome.stdout)}")
            await asyncio.sleep(health["start_interval_sec" if is_early else "interval_sec"])


def last_words(output: bytes, most: int = 400) -> str:
    return output[-most:].decode(errors="replace").strip()


def _tar(folder: Path) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        tar.add(folder.resolve(), ".")
    return buffer.getvalue()
