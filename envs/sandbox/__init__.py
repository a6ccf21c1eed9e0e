"""Runs untrusted programs: one command in a fresh sandbox (`run`), or many in one that lasts (`create`).

Under bubblewrap a program has no network, no environment, and of the host's files only /usr, read-only. The kernel is
shared with the host, so this protects against accidents, not against an attack on the kernel.
"""

from envs.errors import (
    AgentEnvironmentTimeoutError,
    EnvironmentBuildError,
    EnvironmentStartError,
    EnvironmentStartTimeoutError,
    SandboxBrokenError,
    SandboxError,
    SandboxKilledError,
)
from envs.sandbox.base import CONTROL, INSTALL_TMUX, OUTPUT_BYTES, Sandbox, last_words
from envs.sandbox.command import NOBODY, PYTHON, TEST_RUNNER, Limits, Outcome, check, default_workers, run, run_tests
from envs.sandbox.docker import Docker
from envs.sandbox.harbor import Harbor
from envs.sandbox.local import Local
from envs.sandbox.piped import SERVER
from envs.tasks import Task


def create(task: Task, kind: str, patience: float = 60) -> Sandbox:
    return {"local": Local, "docker": Docker, "podman": Docker}.get(kind, Harbor)(task, kind, patience)
