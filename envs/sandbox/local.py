"""--sandbox local: no image and no daemon, only bubblewrap."""

import shlex
from typing import ClassVar

from common import UserError
from envs import dockerfile, sandbox, tasks
from envs.errors import EnvironmentBuildError
from envs.sandbox.base import CONTROL, last_words
from envs.sandbox.command import Limits, isolation, run
from envs.sandbox.piped import Piped


class Local(Piped):
    """Bubblewrap over the host's programs. The Dockerfile's steps are taken anew at each start."""

    VARIABLES: ClassVar = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
    FURNISH = r"""mkdir -p /root /app /var/tmp /home && echo root:x:0:0::/root:/bin/bash >/etc/passwd &&
        echo root:x:0: >/etc/group && echo 127.0.0.1 localhost sandbox >/etc/hosts &&
        echo "PS1='\u@\h:\w# '" >/etc/profile"""

    def check_host(self) -> None:
        sandbox.check()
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
        await self._launch([*isolation(limits, {}, more), "bash"], env={}, cwd="/")
        if any(instruction.word in ("COPY", "ADD") for instruction, _ in build.steps):
            await self.upload(context, dockerfile.CONTEXT)
        steps = [
            f"({step}) </dev/null || {{ echo '(Dockerfile, line {at.line})'; exit 1; }}" for at, step in build.steps
        ]
        finish = f"rm -rf {dockerfile.CONTEXT}; mkdir -p {shlex.quote(self.workdir)}"
        script = "\n".join([self.FURNISH, *steps, finish])
        code, output = await self._call(f"source {CONTROL}/input", script.encode(), 0)
        if code != 0:
            raise EnvironmentBuildError(last_words(output))
        self.workdir = self.task.workdir or build.workdir
        self.variables = build.variables | self.task.variables
        await self._start_entrypoint(build.entrypoint)
