"""Runs untrusted programs: one command in a fresh sandbox (`run`), or many in one that lasts (`Sandbox`).

Under bubblewrap a program has no network, no environment, and of the host's files only /usr, read-only. The kernel is
shared with the host, so this protects against accidents, not against an attack on the kernel.
"""

import asyncio
import base64
import contextlib
import hashlib
import importlib
import io
import json
import math
import os
import re
import secrets
import selectors
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, Literal, cast

from filelock import FileLock

from common import UserError, dockerfile, ranks, storage, tasks
from common.tasks import Task

PYTHON = "/usr/bin/python3"  # The system's: the trainer's own environment is not visible inside.
NOBODY = 65534
# A pass is reported with a word that the program is not given, so neither printing nor exiting early will do.
TEST_RUNNER = """
import json, os, sys, traceback
program, tests, word = json.load(sys.stdin)
scope = vars(sys.modules.setdefault("program", type(sys)("program")))
exec(program, scope)
for test in tests:
    try:
        exec(test, scope)
    except BaseException as error:
        sys.stderr.writelines(traceback.format_exception_only(error))
        os.write(2, f"{word}0".encode())
    else:
        os.write(2, f"{word}1".encode())
os._exit(0)
"""


@dataclass(frozen=True)
class Limits:
    seconds: float = 3
    memory_bytes: int = 2**30  # Address space of each process.
    processes: int = 32  # Threads count too.
    output_bytes: int = 2**20  # Standard output and error together.
    disk_bytes: int = 2**26  # Held in memory.


@dataclass(frozen=True)
class Outcome:
    exit_code: int | None  # None if a limit ended the program.
    stdout: bytes
    stderr: bytes
    stopped_by: Literal["time", "output"] | None = None


# ---- One command ----


def check() -> None:
    """Refuse, with the remedy, unless a Python program can be run in the sandbox."""
    if shutil.which("bwrap") is None:
        raise UserError("running a model's programs needs bubblewrap: sudo apt-get install bubblewrap python3")
    outcome = run([PYTHON, "-c", "print('ready')"], limits=Limits(seconds=60))
    if outcome.stdout != b"ready\n":
        raise UserError(
            f"the sandbox does not start: {outcome.stderr.decode(errors='replace').strip()}\n"
            f"It needs bubblewrap 0.8 or later, {PYTHON}, prlimit, and permission to make user namespaces, which "
            "containers and some distributions withhold (see the sysctls user.max_user_namespaces and "
            "kernel.apparmor_restrict_unprivileged_userns)."
        )


def run(
    command: Sequence[str], stdin: bytes = b"", limits: Limits = Limits(), files: dict[str, bytes] | None = None
) -> Outcome:
    """Run one command in a fresh sandbox, beside `files`. Nothing that it starts outlives the call. Thread-safe."""
    outcome = _run_once(command, stdin, limits, files)
    # Slurm sends its SIGTERM to every process of a job, and the step that is then saved must have true rewards.
    is_ended = outcome.exit_code in (-signal.SIGTERM, 128 + signal.SIGTERM)
    return _run_once(command, stdin, limits, files) if is_ended else outcome


def _run_once(command: Sequence[str], stdin: bytes, limits: Limits, files: dict[str, bytes] | None) -> Outcome:
    with contextlib.ExitStack() as stack:
        descriptors = {}
        for name, content in (files or {}).items():
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            os.pwrite(file.fileno(), content, 0)
            descriptors[name] = file.fileno()
        options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options["start_new_session"] = True  # Out of the reach of Ctrl-C.
        words, kept = [*_isolation(limits, descriptors), *command], list(descriptors.values())
        process = stack.enter_context(subprocess.Popen(words, bufsize=0, env={}, cwd="/", pass_fds=kept, **options))
        try:
            return _communicate(process, stdin, limits)
        finally:
            process.kill()  # This ends the sandbox's process namespace, and everything in it.


def run_tests(program: str, tests: Sequence[str], seconds: float) -> tuple[list[bool], str]:
    """Run a Python program, then each test in its namespace. Returns which passed, and a note on any failure."""
    word = secrets.token_hex()
    outcome = run([PYTHON, "-c", TEST_RUNNER], json.dumps([program, tests, word]).encode(), Limits(seconds))
    errors = outcome.stderr.decode(errors="replace")
    passed = [result == "1" for result in re.findall(f"{word}([01])", errors)]
    note = f"{outcome.stopped_by} limit" if outcome.stopped_by else re.sub(f"{word}[01]", "", errors)[-200:]
    return (passed + [False] * len(tests))[: len(tests)], note  # A test that was never reached has failed.


def default_workers() -> int:
    """Programs for each rank to run at once. With more than it has cores, they use up each other's time. Collective."""
    return max(1, min(8, len(os.sched_getaffinity(0)) // len(ranks.node_ranks())))


def _isolation(limits: Limits, files: dict[str, int], more: str = "") -> list[str]:
    words = "--unshare-all --unshare-user --disable-userns --uid 0 --gid 0 --cap-drop ALL --die-with-parent"
    words += " --new-session --hostname sandbox --setenv PATH /usr/bin:/bin --setenv HOME /tmp --setenv LANG C.UTF-8"
    words += " --setenv PYTHONHASHSEED 0 --setenv OMP_NUM_THREADS 1"
    words += f" --size {limits.disk_bytes} --tmpfs / --ro-bind /usr /usr --dir /tmp --chdir /tmp"
    words += "".join(f" --ro-bind-try /{path} /{path}" for path in ("bin", "lib", "lib64", "etc/alternatives"))
    words += f" --proc /proc --dev /dev --size {limits.disk_bytes} --tmpfs /dev/shm --remount-ro /dev {more}"
    copies = [word for name, descriptor in files.items() for word in ("--file", str(descriptor), f"/tmp/{name}")]
    limited = ["prlimit", f"--as={limits.memory_bytes}", f"--nproc={limits.processes}", "--core=0", "--"]
    # The kernel does not limit root's processes. Not Popen(user=...), which would copy the trainer's page tables.
    as_nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"] if os.geteuid() == 0 else []
    return [*as_nobody, shutil.which("bwrap") or "bwrap", *words.split(), *copies, *limited]


def _communicate(process: subprocess.Popen, stdin: bytes, limits: Limits) -> Outcome:
    """`Popen.communicate`, but it stops reading at the output limit."""
    deadline, unsent = time.monotonic() + limits.seconds, memoryview(stdin)
    feed, stdout, stderr = cast(IO[bytes], process.stdin), bytearray(), bytearray()
    os.set_blocking(feed.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(feed, selectors.EVENT_WRITE)
        selector.register(cast(IO[bytes], process.stdout), selectors.EVENT_READ, stdout)
        selector.register(cast(IO[bytes], process.stderr), selectors.EVENT_READ, stderr)
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if key.fileobj is feed:
                    try:
                        unsent = unsent[os.write(key.fd, unsent) :]
                    except BrokenPipeError:  # The program need not read its input.
                        unsent = unsent[:0]
                    if not unsent:
                        selector.unregister(feed)
                        feed.close()
                elif chunk := os.read(key.fd, 2**16):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
            if len(stdout) + len(stderr) > limits.output_bytes:
                return Outcome(None, bytes(stdout), bytes(stderr), "output")
    with contextlib.suppress(subprocess.TimeoutExpired):
        return Outcome(process.wait(max(0, deadline - time.monotonic())), bytes(stdout), bytes(stderr))
    return Outcome(None, bytes(stdout), bytes(stderr), "time")


# ---- A sandbox that lasts for an episode ----


class SandboxError(Exception):
    """What ends one episode and not the run. Any other exception is a bug."""


class EnvironmentStartError(SandboxError):
    """The image, the engine or the health check failed."""


class EnvironmentStartTimeoutError(EnvironmentStartError):
    pass


class EnvironmentBuildError(EnvironmentStartError):
    """A step of the Dockerfile failed, and would again."""


class AgentEnvironmentTimeoutError(SandboxError):
    """The sandbox hangs."""


class SandboxKilledError(SandboxError, ConnectionError):
    """From outside. Nothing inside can signal a sandbox's first process."""


class SandboxBrokenError(SandboxError):
    """From inside: its programs were deleted, or its disk or process table is full."""


OUTPUT_BYTES = 2**23  # Of one command. What follows is cut off.
CONTROL = "/.ctl"  # A mount of its own, which has room when the sandbox's disk is full.
# The sandbox's first process. It reads "word, input size, command, NUL, input", and answers "output, word, exit code".
# Output goes through a file, so that a program left in the background cannot hold the answer open.
SERVER = f"""
exec 2>/dev/null
while IFS=' ' read -r -d '' word size command; do
  file={CONTROL}/$word input=/dev/null
  if ((size)); then input={CONTROL}/input; head -c "$size" >$input || exit; fi
  (eval "$command") <$input >$file 2>&1
  code=$?
  if [[ -s $file ]]; then head -c {OUTPUT_BYTES} $file; : >$file; fi
  echo "$word$code"
done
"""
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
        self.task, self.kind, self.patience = task, kind, patience
        self.workdir, self.variables = task.workdir or ".", task.variables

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
        began, longest = time.monotonic(), (seconds or 0) + self.patience
        try:
            async with asyncio.timeout(longest):  # Python 3.11's wait_for loses a cancellation that meets the answer.
                code, output = await self._call(script, stdin, longest)
        except TimeoutError as error:
            raise AgentEnvironmentTimeoutError(f"no answer from the sandbox in {longest:g} s") from error
        is_late = seconds and code in (124, 137) and time.monotonic() - began >= seconds
        return Outcome(None, output, b"", "time") if is_late else Outcome(code, output, b"")

    async def upload(self, folder: Path, target: str) -> None:
        """Make `target` a copy of a folder, whatever was there."""
        to, archive = shlex.quote(target), await asyncio.to_thread(_tar, folder)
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
        health, began, failures = self.task.healthcheck, time.monotonic(), 0
        while (
            health["command"] and (outcome := await self.exec(health["command"], health["timeout_sec"])).exit_code != 0
        ):
            is_early = time.monotonic() - began < health["start_period_sec"]
            if (failures := failures + (not is_early)) >= max(1, health["retries"]):
                raise EnvironmentStartError(f"the health check failed: {last_words(outcome.stdout)}")
            await asyncio.sleep(health["start_interval_sec" if is_early else "interval_sec"])


class _Piped(Sandbox):
    """Talks to SERVER through a child's pipes. When this process dies they close, and so the sandbox ends too."""

    _spawn: asyncio.Future | None = None
    _process: asyncio.subprocess.Process | None = None

    async def _launch(self, command: list[str], **options: Any) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        # In a session of its own: a Ctrl-C that reached it first would look like an outage.
        options |= pipes | {"limit": 2 * OUTPUT_BYTES, "start_new_session": True}
        self._spawn = asyncio.ensure_future(asyncio.create_subprocess_exec(*[*command, "-c", SERVER], **options))
        try:
            self._process = await asyncio.shield(self._spawn)  # Cancelled halfway, it would leave a child behind.
        except OSError as error:
            raise EnvironmentStartError(str(error)) from error
        await self._call(":", b"", 0)

    async def _start_entrypoint(self, entrypoint: list[str]) -> None:
        if entrypoint:
            await self.exec(f"setsid {shlex.join([*entrypoint, 'sh', '-c', 'sleep infinity'])} &>/dev/null &")

    async def _call(self, script: str, stdin: bytes, seconds: float) -> tuple[int, bytes]:
        process: Any = self._process
        word = secrets.token_hex()
        process.stdin.write(f"{word} {len(stdin)} {script}\0".encode() + stdin)
        try:
            output = await process.stdout.readuntil(word.encode())
            return int(await process.stdout.readline()), output.removesuffix(word.encode())
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError, ValueError) as error:
            code = await process.wait() if process.stdout.at_eof() else 1
            # A signal, or the engine's own failure. Docker's client gives 0 for a container killed behind podman's API.
            from_outside = code <= 0 or code in (125, 137, 143, 255)
            message = f"the sandbox ended with code {code}. {last_words(getattr(error, 'partial', b''))}".strip()
            raise (SandboxKilledError if from_outside else SandboxBrokenError)(message) from None

    async def _close(self) -> None:
        with contextlib.suppress(OSError, TimeoutError):  # It never started, is gone already, or cannot be ended.
            if self._spawn is not None:
                (process := await self._spawn).stdin.close()
                if process.returncode is None:  # The whole group: early on, bubblewrap's child would not follow it.
                    os.killpg(process.pid, signal.SIGKILL)
                await asyncio.wait_for(process.wait(), self.patience)


class Local(_Piped):
    """Bubblewrap over the host's programs. The Dockerfile's steps are taken anew at each start."""

    VARIABLES: ClassVar = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
    FURNISH = r"""mkdir -p /root /app /var/tmp /home && echo root:x:0:0::/root:/bin/bash >/etc/passwd &&
        echo root:x:0: >/etc/group && echo 127.0.0.1 localhost sandbox >/etc/hosts &&
        echo "PS1='\u@\h:\w# '" >/etc/profile"""

    def check_host(self) -> None:
        check()
        if run(["sh", "-c", "command -v tmux"], limits=Limits(seconds=60)).exit_code != 0:
            raise UserError("the local sandbox needs tmux in /usr/bin: sudo apt-get install tmux")

    def check_task(self) -> None:
        super().check_task()
        dockerfile.plan(self.task.folder / "environment", self.VARIABLES)

    async def _open(self) -> None:
        context = self.task.folder / "environment"
        build = dockerfile.plan(context, self.VARIABLES)
        limits = Limits(memory_bytes=self.task.memory_mb << 20, processes=256, disk_bytes=self.task.storage_mb << 20)
        more = f"--as-pid-1 --size {2 * tasks.MOST_BYTES} --tmpfs {CONTROL} --ro-bind-try /sbin /sbin"
        more += " --ro-bind-try /etc/ld.so.cache /etc/ld.so.cache --chdir /"
        await self._launch([*_isolation(limits, {}, more), "bash"], env={}, cwd="/")
        if any(instruction.word in ("COPY", "ADD") for instruction, _ in build.steps):
            await self.upload(context, dockerfile.CONTEXT)
        steps = [
            f"({step}) </dev/null || {{ echo '(Dockerfile, line {at.line})'; exit 1; }}" for at, step in build.steps
        ]
        finish = f"rm -rf {dockerfile.CONTEXT}; mkdir -p {shlex.quote(self.workdir)}"
        code, output = await self._call(
            f"source {CONTROL}/input", "\n".join([self.FURNISH, *steps, finish]).encode(), 0
        )
        if code != 0:
            raise EnvironmentBuildError(last_words(output))
        self.workdir = self.task.workdir or build.workdir
        self.variables = build.variables | self.task.variables
        await self._start_entrypoint(build.entrypoint)


class Docker(_Piped):
    """The docker or podman command line."""

    _images: ClassVar[dict[Path, asyncio.Future[tuple[str, list[str]]]]] = {}  # Builds under way, by task folder.
    # Removes the container once its own input closes, as when this process dies. SERVER would first finish its command.
    REMOVER = 'exec >/dev/null 2>&1; read _; "$0" kill "$1"; exec "$0" rm --force "$1"'
    _remover: Any = None

    def __init__(self, task: Task, kind: str, patience: float) -> None:
        super().__init__(task, kind, patience)
        self._program, self._name = shutil.which(kind) or "podman", f"cleanpost-{secrets.token_hex(8)}"

    def check_host(self) -> None:
        try:
            self._engine("info", seconds=120)
        except EnvironmentStartError as error:
            raise UserError(f"--sandbox {self.kind} needs a working docker or podman: {error}") from error

    def check_task(self) -> None:
        super().check_task()
        if not (self.task.image or (self.task.folder / "environment/Dockerfile").is_file()):
            raise UserError("it has neither environment/Dockerfile nor a docker_image")

    async def _open(self) -> None:
        task = self.task
        if task.folder not in self._images:  # A group's episodes start together, and wait on one thread.
            self._images[task.folder] = asyncio.ensure_future(asyncio.to_thread(self._build))
            self._images[task.folder].add_done_callback(lambda _: self._images.pop(task.folder))
        image, entrypoint = await asyncio.shield(self._images[task.folder])
        options = f"run --rm --interactive --name {self._name} --cpus {task.cpus:g} --memory {task.memory_mb}m"
        options += f" --security-opt no-new-privileges --user 0 --tmpfs {CONTROL} --entrypoint bash"
        options += "" if task.has_network else " --network none"
        self._remover = await asyncio.create_subprocess_exec(
            "sh", "-c", self.REMOVER, self._program, self._name, stdin=subprocess.PIPE, start_new_session=True
        )
        await self._launch([self._program, *options.split(), image])
        await self.exec(f"mkdir -p {shlex.quote(self.workdir)}")
        await self._start_entrypoint(entrypoint)

    async def _close(self) -> None:
        children: list[Any] = [child for child in (self._remover, self._process) if child]
        for child in children:  # A container that starts too late for the remover ends with its input.
            child.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(child.wait() for child in children)), self.patience)
        await super()._close()

    def _build(self) -> tuple[str, list[str]]:
        """The image, with tmux added, and its entry point. It is named by its contents, so tasks and ranks share it."""
        context, digest = self.task.folder / "environment", hashlib.sha256(repr(self.task.image).encode())
        for file in [] if self.task.image else sorted(context.rglob("*")):
            content = (
                os.readlink(file)
                if file.is_symlink()
                else file.is_file() and hashlib.sha256(file.read_bytes()).digest()
            )
            digest.update(repr((str(file.relative_to(context)), file.lstat().st_mode, content)).encode())
        image, seconds = f"localhost/cleanpost:{digest.hexdigest()[:24]}", self.task.start_seconds
        with FileLock(storage.cache_folder() / f"{digest.hexdigest()[:24]}.lock"):
            if not self._engine("images", "--quiet", image, seconds=seconds):
                if not self.task.image:
                    self._engine("build", "--tag", f"{image}-base", str(context), seconds=seconds)
                with tempfile.TemporaryDirectory() as folder:
                    base = self.task.image or f"{image}-base"
                    Path(folder, "Dockerfile").write_text(f"FROM {base}\nUSER 0\nRUN {INSTALL_TMUX}\n")
                    self._engine("build", "--tag", image, folder, seconds=seconds)
        settings = json.loads(self._engine("image", "inspect", image, seconds=seconds))[0]["Config"]
        return image, settings.get("Entrypoint") or []

    def _engine(self, *words: str, seconds: float) -> bytes:
        try:
            result = subprocess.run([self._program, *words], capture_output=True, timeout=seconds)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise EnvironmentStartError(str(error)) from error
        if result.returncode != 0:
            raise EnvironmentStartError(f"{self.kind} {words[0]}: {last_words(result.stdout + result.stderr)}")
        return result.stdout.strip()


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
        if (name := self.kind.removeprefix("harbor:")) not in (names := [it.value for it in types.EnvironmentType]):
            raise UserError(f"Harbor has no environment {name!r}. It has {', '.join(sorted(names))}")
        return factory.EnvironmentFactory, types.EnvironmentType(name), task.Task, trials.TrialPaths

    def _create(self, scratch: Path) -> Any:
        factory, kind, read_task, trial_paths = self._import()
        with _harbor_errors():
            paths, settings = trial_paths(trial_dir=scratch), read_task(self.task.folder).config.environment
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
        file, source = f"{CONTROL}-{secrets.token_hex()}", f"base64 -d <<<'{base64.b64encode(stdin).decode()}'"
        if len(source) > 2**15:  # Too long for a command line.
            (local := Path(self._scratch.name, "input")).write_bytes(stdin)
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


def create(task: Task, kind: str, patience: float = 60) -> Sandbox:
    return {"local": Local, "docker": Docker, "podman": Docker}.get(kind, Harbor)(task, kind, patience)


def last_words(output: bytes, most: int = 400) -> str:
    return output[-most:].decode(errors="replace").strip()


@contextlib.contextmanager
def _harbor_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each provider's client has exceptions of its own.
        raise SandboxError(f"{type(error).__name__}: {error}") from error


def _tar(folder: Path) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        tar.add(folder.resolve(), ".")
    return buffer.getvalue()
