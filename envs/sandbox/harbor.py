"""--sandbox harbor:TYPE: the environments of the Harbor package, cloud providers among them."""

import asyncio
import base64
import contextlib
import importlib
import math
import os
import re
import secrets
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import UserError
from envs.errors import EnvironmentStartError, SandboxError, SandboxKilledError
from envs.sandbox.base import CONTROL, INSTALL_TMUX, OUTPUT_BYTES, Sandbox, last_words


class Harbor(Sandbox):
    """One of Harbor's environments, such as harbor:daytona. Its errors become the `__cause__` of ours."""

    provides = ("compose", "GPUs", "a network allowlist")  # If the environment says so, in `check_task`.
    _environment: Any = None

    def check_host(self) -> None:
        factory, kind, _, _ = self._import()
        try:
            factory.run_preflight(kind)  # That the engine answers, or that a key is set.
        except (SystemExit, ImportError) as error:
            raise UserError(f"--sandbox {self.kind}: {error}") from error

    def check_task(self) -> None:
        super().check_task()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self._create(Path(scratch))
            except UserError:  # No fault of the task's: `check_host` reports it, once.
                pass
            except SandboxError as error:
                raise UserError(f"--sandbox {self.kind}: {error}") from error

    def _import(self) -> tuple[Any, Any, Any, Any]:
        """Harbor's factory, our type of environment, and its classes for a task and for a trial's folders."""
        os.environ["HARBOR_TELEMETRY"] = "0"
        try:
            modules = "environments.factory", "models.environment_type", "models.task.task", "models.trial.paths"
            factory, types, task, trials = (importlib.import_module(f"harbor.{name}") for name in modules)
        except ImportError as error:
            raise UserError("Harbor is not installed. It needs Python 3.12: pip install '.[harbor]'") from error
        name = self.kind.removeprefix("harbor:")
        names = [it.value for it in types.EnvironmentType]
        if name not in names:
            raise UserError(f"Harbor has no environment {name!r}. It has {', '.join(sorted(names))}")
        return factory.EnvironmentFactory, types.EnvironmentType(name), task.Task, trials.TrialPaths

    def _create(self, scratch: Path) -> Any:
        factory, kind, read_task, trial_paths = self._import()
        with _harbor_errors():
            settings = read_task(self.task.folder).config.environment
            paths = trial_paths(trial_dir=scratch)
            paths.mkdir()
            return factory.create_environment(
                kind,
                environment_dir=self.task.folder / "environment",
                environment_name=self.task.name,
                session_id=f"cleanpost-{secrets.token_hex(8)}",
                trial_paths=paths,
                task_env_config=settings.model_copy(update={"env": self.task.variables}),  # As we expanded them.
                network_policy=settings.resolve_baseline(),  # Without it the network is open.
                override_cpus=self.task.cpus,
                override_memory_mb=self.task.memory_mb,
                override_storage_mb=self.task.storage_mb,
                **{"auto_snapshot": True} if self.kind == "harbor:daytona" else {},
            )

    async def _open(self) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._environment = self._create(Path(self._scratch.name))
        with _harbor_errors():
            await self._environment.start(force_build=False)
        prepare = f"mkdir -p {CONTROL} {shlex.quote(self.workdir)}; {INSTALL_TMUX}"
        outcome = await self.exec(prepare, self.task.start_seconds)
        if outcome.exit_code != 0:
            raise EnvironmentStartError(f"cannot install tmux: {last_words(outcome.stdout)}")

    async def _call(self, script: str, stdin: bytes, seconds: float) -> tuple[int, bytes]:
        file = f"{CONTROL}-{secrets.token_hex()}"
        source = f"base64 -d <<<'{base64.b64encode(stdin).decode()}'"
        if len(source) > 2**15:  # Too long for a command line.
            local = Path(self._scratch.name, "input")
            local.write_bytes(stdin)
            try:
                with _harbor_errors():
                    await self._environment.upload_file(local, f"{file}-input")
            except SandboxError:
                await self._call(":", b"", seconds)  # If the sandbox is gone, that is the error to report.
                raise
            source = f"{{ cat {file}-input; rm {file}-input; }}"
        whole = f"{source} | ({script}) >{file} 2>&1; code=$?; head -c {OUTPUT_BYTES} {file} | base64; rm {file}"
        command = shlex.join(["bash", "-c", f'{whole}; echo "exit:$code"'])
        cwd = "/" if self.task.workdir else None  # Harbor's default is that folder, and fails if it is not there.
        with _harbor_errors():
            result = await self._environment.exec(command, cwd=cwd, timeout_sec=math.ceil(seconds) + 1, user="root")
        if not (answer := re.search(r"^((?:[\w+/=]+\n)*)exit:(\d+)$", result.stdout or "", re.MULTILINE)):
            raise SandboxKilledError(f"no answer: {last_words(f'{result.stdout} {result.stderr}'.encode())}")
        return int(answer[2]), base64.b64decode(answer[1])

    async def _close(self) -> None:
        if self._environment is not None:
            try:
                with self._scratch, _harbor_errors():
                    await asyncio.wait_for(self._environment.stop(delete=True), 5 * self.patience)
            except SandboxError as error:  # The episode's result stands.
                print(f"warning: the sandbox of {self.task.name} may still be running: {error}", file=sys.stderr)


@contextlib.contextmanager
def _harbor_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each provider's client has exceptions of its own.
        raise SandboxError(f"{type(error).__name__}: {error}") from error
