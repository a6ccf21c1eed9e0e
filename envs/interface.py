"""What agent_rl.py asks of an environment: given a task and a way to speak, a reward or a classified error."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from envs.errors import EpisodeError

# Takes the next user message. Gives the model's reply, or None if that ran past the token limit.
Speaker = Callable[[str], Awaitable[str | None]]
# Seconds, from any origin. It stands still while the model's rank is training, which is not the agent's time.
Clock = Callable[[], float]


@dataclass
class Result:
    reward: float | None = None  # None if the episode was never graded.
    note: str = ""  # For a person to read, such as the end of the tests' output.
    errors: list[EpisodeError] = field(default_factory=list)  # In order. Grading can fail after the agent has.
    parse_errors: int = 0  # Replies that could not be read.


class Environment(Protocol):
    """A task is any object that pickles and has the strings `name`, `path` (unique in its set) and `instruction`.

    agent_rl.py enforces the limits on tokens. Those on turns and time (--max-turns, --agent-timeout), like the flags
    for sandboxes, prompts and parsing, have an effect only if the environment reads them.
    """

    def read_tasks(self, held_out: bool) -> list[Any]:
        """Those of --data or --eval-data, in the same order on every rank. All ranks call it together."""

    def fingerprint(self, tasks: Sequence[Any]) -> str:
        """Changes whenever what is asked, or how it is judged, does. A resume then warns."""

    def check_host(self, task: Any) -> None:
        """Raise a UserError, with the remedy, unless this machine can play such a task."""

    def first_message(self, task: Any) -> str:
        """As far as it is known before the episode. It is shown by --dry-run, and checked against --max-length."""

    async def play(self, task: Any, speak: Speaker, clock: Clock) -> Result:
        """One attempt, graded. An EpisodeError, such as one from `speak`, may be raised or put in the result."""
