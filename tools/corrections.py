"""On-policy expert corrections (arXiv:2512.14895): make sft.py's data with agent_rl.py's episode loop.

The student begins each task. After a random number of turns an expert takes over, with the same history and the same
terminal. Episodes that are solved, and do not loop, are kept, with the student's turns marked as context.

    python tools/corrections.py --model student/ --data tasks/ --output corrections.jsonl \\
        --expert-url https://host/v1 --expert-model NAME --student-turns 0 30

--student-turns 0 0 gives plain demonstrations, and needs no --model. Without an expert the student plays to the end
and all its turns are trained: rejection sampling.
"""

import asyncio
import contextlib
import dataclasses
import fcntl
import hashlib
import itertools
import json
import math
import os
import random
import re
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch.distributed as dist

import agent_rl
from agent_rl import Episode, Worker
from common import UserError, config, sandbox, stopping, storage
from common.config import JsonObject, launch, require
from common.logging import say, warn
from common.tasks import Task
from tools.expert import Expert, ExpertError, ExpertUnavailableError, Stopwatch

MOST_LOST = 16  # Episodes in a row that may be lost to outages.
# Of agent_rl.py's settings, those that shape an episode. The rest are for training.
USED = """model config data data_split task_variables reward_key sandbox sandbox_cpus sandbox_memory_mb
    sandbox_storage_mb prompt_template chat_template chat_template_kwargs response_prefix strict_parser max_turns
    max_length max_new_tokens temperature top_p top_k agent_timeout verifier_timeout sandbox_timeout error_treatments
    default_treatment final_errors max_retries retry_wait retry_multiplier max_retry_wait engine max_episodes max_active
    max_batched_tokens engine_memory_gib vllm_options seed precision dry_run resume"""


@dataclass(frozen=True)
class Args(agent_rl.Args):
    """Make on-policy expert corrections for sft.py. It takes agent_rl.py's configs, and names what it does not use."""

    output: str = "corrections.jsonl"
    """The kept episodes. Every episode, with its verdict, goes to this name plus .log, which --resume reads."""
    episodes_per_task: int = 1
    """Each draws its own number of student turns."""
    student_turns: tuple[int, int] = (0, 30)
    """The fewest and the most turns that the student plays before the expert takes over."""
    student_temperature: float | None = None
    """0 is greedy, as in the paper. Default: --temperature."""
    expert_url: str | None = None
    """An OpenAI-compatible endpoint, up to and including /v1."""
    expert_model: str | None = None
    """The model's name there."""
    expert_key_variable: str = "OPENAI_API_KEY"
    """The environment variable that holds the key, if the endpoint needs one."""
    expert_options: JsonObject = field(default_factory=dict)
    """Further fields of each request, such as '{"temperature": 0}'. A null removes one, such as max_tokens."""
    expert_timeout: float = 600
    """Seconds to wait for one answer."""
    expert_retries: int = 8
    """Times that a request is sent again after a rate limit or an outage."""

    def __post_init__(self) -> None:
        if self.oracle or self.eval_only:
            raise UserError("--oracle and --eval-only belong to agent_rl.py")
        require(self, "episodes_per_task expert_timeout", lambda x: 0 < x < math.inf, "above 0")
        require(self, "student_temperature expert_retries", lambda x: 0 <= x < math.inf, "0 or more")
        require(self, "student_turns", lambda x: 0 <= x[0] <= x[1], "two counts from 0, the smaller first")
        require(self, "expert_url", lambda x: bool(re.fullmatch(r"https?://[^@?#\s]+", x)), "a plain http(s) address")
        require(self, "output", lambda x: x.endswith(".jsonl") and "://" not in x, "a local .jsonl file")
        if (self.expert_url is None) != (self.expert_model is None):
            raise UserError("--expert-url and --expert-model go together")
        if self.expert_url and self.student_turns[0] >= (self.max_turns or math.inf):
            raise UserError(f"--student-turns leaves the expert none of the {self.max_turns} of --max-turns")
        if self.data is None or (self.model is None and self.has_student):
            raise UserError("it needs --data, and --model unless an expert plays alone (--student-turns 0 0)")
        self.of_agent()

    @property
    def has_student(self) -> bool:
        return self.expert_url is None or self.student_turns[1] > 0

    def of_agent(self) -> agent_rl.Args:
        """The student plays as in an evaluation, where the temperature may be 0 and no log-prob is needed."""
        values: dict[str, Any] = {name: getattr(self, name) for name in USED.split()} | {"model": self.model or ""}
        return agent_rl.Args(**values, eval_only=True, eval_data=self.data, eval_temperature=self.student_temperature)


# ---- The method: who plays which turn, and what is kept ----

Message = dict[str, Any]
READS = re.compile(r"\s*(cat|head|tail|less|more|nl|sed -n)\s[^>]*")


def action(reply: str) -> str:
    """What a reply types; or the reply itself, if nothing can be read from it."""
    parsed = agent_rl.parse_reply(reply.rpartition("</think>")[2], strict=False)
    return reply if parsed.error else "".join(keys for keys, _ in parsed.commands)


def is_loop(actions: list[str]) -> bool:
    """One action three times running, or twenty file reads running. To type nothing is to wait, and no action."""

    def longest_run(values: Iterator[Any]) -> int:
        return max((len(list(run)) for value, run in itertools.groupby(values) if value), default=0)

    reads = (bool(keys.strip()) and all(map(READS.fullmatch, keys.strip().splitlines())) for keys in actions)
    return longest_run(keys.strip() for keys in actions) >= 3 or longest_run(reads) >= 20


class Attempt:
    """One episode of a task. The student has its first `switch` turns."""

    def __init__(self, task: Task, number: int, student: Worker | None, expert: Expert | None, args: Args) -> None:
        self.task, self.number, self.student, self.expert, self.args = task, number, student, expert, args
        draw = random.Random(f"{args.seed} {task.path} {number}")  # The same after a resume, whatever else is played.
        self.switch = draw.randint(*args.student_turns) if expert else sys.maxsize
        self.messages: list[Message] = []
        self.failure: ExpertError | None = None

    async def take_turns(self, template: str, box: sandbox.Sandbox, episode: Episode) -> None:
        self.messages, self.failure = [], None  # After an outage of the sandbox, it is played again.
        args, clock, student = self.args.of_agent(), Stopwatch(), self.student
        as_student = student and agent_rl.speaker(episode, student.chat, student.arrivals.put, args)

        async def speak(observation: str) -> str | None:
            history = [*self.messages, {"role": "user", "content": observation.strip(), "mask_input_ids": True}]
            is_expert = len(self.messages) // 2 >= self.switch
            if self.expert and is_expert:
                message, reply = await self.expert.answer(history, clock)
            elif as_student:
                reply, message = await as_student(observation), dict(episode.messages[-1])
            # A reply that was cut off or rejected typed nothing, and is no example to follow.
            is_sound = reply is not None and not agent_rl.parse_reply(reply, args.strict_parser).error
            is_trained = is_sound and (is_expert or self.expert is None)
            self.messages = [*history, message | {"mask_input_ids": not is_trained}]
            return reply

        try:
            await agent_rl.act(speak, box, template, episode, args, clock)
        except ExpertError as error:  # Not for `play`, which would pay for the whole episode again.
            self.failure = error

    def verdict(self, episode: Episode) -> str:
        if episode.reward is None or isinstance(self.failure, ExpertUnavailableError):
            return "lost"
        if self.failure or episode.reward < 1:
            return "failed" if self.failure or episode.error else "unsolved"
        if is_loop([action(message["content"]) for message in self.messages[1::2]]):
            return "loop"
        if all(message["mask_input_ids"] for message in self.messages):
            return "nothing to train"
        controls = self.student.chat.controls.values() if self.student else []
        if any(token in message["content"] for message in self.messages[::2] for token in controls):
            return "control token"  # The terminal spelt one, and sft.py would take it for the real thing.
        return "kept"

    async def play(self, template: str) -> dict[str, Any]:
        async def player(box: sandbox.Sandbox, episode: Episode) -> None:
            await self.take_turns(template, box, episode)

        episode = await agent_rl.play(player, self.task, Episode(0, "eval"), self.args.of_agent())
        error, note = (type(self.failure).__name__, self.failure) if self.failure else (episode.error, episode.note)
        record = {"task": self.task.path, "episode": self.number, "verdict": self.verdict(episode)}
        record |= {"reward": episode.reward, "error": error, "note": str(note)}
        record |= {"model_switch_idx": min(self.switch, len(self.messages) // 2) if self.expert else 0}
        return record | {"chat_template_kwargs": self.args.chat_template_kwargs, "messages": self.messages}


# ---- The files ----


class Records:
    """The log holds a line of settings, then every episode. The output is its kept lines, so a kill loses neither."""

    def __init__(self, log: IO[bytes], output: Path, settings: dict[str, Any], secrets: dict[str, str]) -> None:
        self.log, self.output, self.secrets = log, output, secrets
        self.verdicts: dict[tuple[str, int], str] = {}  # By task and episode.
        try:
            fcntl.lockf(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is writing to {output}") from None
        end = log.seek(0)
        with (partial := output.with_name(f".{output.name}.partial")).open("wb") as kept:
            for number, line in enumerate(itertools.takewhile(lambda line: line.endswith(b"\n"), log), 1):
                try:
                    record, end = json.loads(line), end + len(line)
                    if number == 1 and (changed := [n for n, was in record.items() if settings.get(n, was) != was]):
                        warn(f"changed since {output} was begun: {', '.join(changed)}")
                    if number > 1:
                        self.verdicts[record["task"], record["episode"]] = record["verdict"]
                        kept.write(line if record["verdict"] == "kept" else b"")
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    raise UserError(f"{log.name}, line {number}: it is not a record of ours") from error
        partial.replace(output)
        log.truncate(end)  # A kill may have left half a line.
        if end == 0:
            self.append(log, settings)

    def append(self, file: IO[bytes], record: dict[str, Any]) -> None:
        line = json.dumps(record, ensure_ascii=False)
        for name, secret in self.secrets.items():
            line = line.replace(json.dumps(secret, ensure_ascii=False)[1:-1], f"${{{name}}}")
        file.write(f"{line}\n".encode(errors="replace"))
        file.flush()

    def add(self, record: dict[str, Any]) -> None:
        self.verdicts[record["task"], record["episode"]] = record["verdict"]
        self.append(self.log, record)
        if record["verdict"] == "kept":
            with self.output.open("ab") as file:
                self.append(file, record)

    def summary(self) -> str:
        return ", ".join(f"{count:,} {verdict}" for verdict, count in Counter(self.verdicts.values()).most_common())


# ---- Running ----


def load_student(chat: agent_rl.Chat, args: agent_rl.Args) -> Worker:
    from transformers import AutoModelForCausalLM

    student = Worker(folder := storage.fetch_model(str(args.model)), chat, {}, args.seed, args)
    lm = AutoModelForCausalLM.from_pretrained(folder, dtype=agent_rl.compute_dtype(args, student.device))
    student.load(((name, weight.to(student.device)) for name, weight in lm.state_dict().items()), 0)
    return student


async def collect(waiting: deque[Attempt], records: Records, template: str, goes_on: Callable[[], bool]) -> None:
    """Whatever still runs at the end is cancelled by asyncio.run, and stops its sandbox."""
    running, lost, reported = set[asyncio.Task](), 0, time.monotonic()
    while (waiting or running) and goes_on():
        while waiting and len(running) < waiting[0].args.max_episodes:
            running.add(asyncio.create_task(waiting.popleft().play(template)))
        done, running = await asyncio.wait(running, timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
        for finished in sorted(done, key=lambda task: task.exception() is not None):
            records.add(record := finished.result())
            if (lost := lost + 1 if record["verdict"] == "lost" else 0) == MOST_LOST:
                raise UserError(f"{lost} episodes in a row were lost, the last to {record['error']}: see the .log file")
        if done and time.monotonic() - reported > 30:
            say(f"{len(waiting) + len(running):,} episodes to go: {records.summary()}")
            reported = time.monotonic()


def play_all(attempts: deque[Attempt], records: Records, template: str, student: Worker | None) -> None:
    """The student's engine has the main thread, and the episodes another."""
    is_over = threading.Event()
    stopping.defer()
    with ThreadPoolExecutor(1) as thread:
        episodes = thread.submit(asyncio.run, collect(attempts, records, template, lambda: not is_over.is_set()))
        try:
            while not (episodes.done() or stopping.noted()):
                student.step() if student else time.sleep(0.05)
        finally:
            is_over.set()
        episodes.result()
    if number := stopping.noted():
        raise stopping.Stopped("stopped on request: --resume plays the rest", number)


def main(args: Args) -> None:
    agent_rl.init_distributed(args.collective_timeout)
    if dist.get_world_size() > 1:
        raise UserError("it runs in one process: for several GPUs, start one on each, with its own tasks and --output")
    settings, output = config.settings(args), Path(args.output).expanduser()
    usual = config.settings(agent_rl.Args(model="", data=""))
    if unused := [name for name, value in usual.items() if name not in USED.split() and settings[name] != value]:
        say(f"not used here, since nothing is trained: {', '.join(unused)}")
    log = output.with_name(f"{output.name}.log")
    if (output.exists() or log.exists()) and not (args.resume and log.exists()):
        raise UserError(f"{output} is taken: choose another --output" + (", or pass --resume" if log.exists() else ""))

    tasks, template = agent_rl.load_tasks(args, held_out=False), agent_rl.read_prompt_template(args)
    sandbox.create(tasks[0], args.sandbox).check_host()
    chat = agent_rl.Chat(storage.fetch_model(str(args.model), weights=False), args) if args.has_student else None
    say(f"{len(tasks) * args.episodes_per_task:,} episodes, " + ("with an expert" if args.expert_url else "no expert"))
    if args.dry_run:
        return
    values = {name: os.environ.get(name, "").strip() for name in (*args.task_variables, args.expert_key_variable)}
    expert = None
    if args.expert_url:
        request = {"model": args.expert_model, "max_tokens": args.max_new_tokens} | args.expert_options
        key = values[args.expert_key_variable]
        expert = Expert(args.expert_url, key, request, args.expert_timeout, args.expert_retries)
        asyncio.run(expert.check())

    with contextlib.ExitStack() as cleanup:
        with storage.writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            settings = {name: value for name, value in settings.items() if name not in unused and name != "resume"}
            settings["the template"] = hashlib.sha256(template.encode()).hexdigest()[:16]
            secrets = {name: value for name, value in values.items() if len(value) >= 8}  # Not "1" or "none".
            records = Records(cleanup.enter_context(log.open("a+b")), output, settings, secrets)
        jobs = itertools.product(range(args.episodes_per_task), tasks)
        left = [(task, n) for n, task in jobs if records.verdicts.get((task.path, n), "lost") == "lost"]
        # After a resume, the same seed would draw the same first tokens again.
        resumed = dataclasses.replace(args.of_agent(), seed=args.seed + len(records.verdicts))
        student = load_student(chat, resumed) if chat and left else None
        if student:
            cleanup.callback(student.engine.close)
            cleanup.callback(student.stop_episodes)
        cleanup.callback(stopping.restore)
        play_all(deque(Attempt(*job, student, expert, args) for job in left), records, template, student)

    say(f"{output}: {records.summary()}" + (f". The expert's tokens: {dict(expert.usage)}" if expert else ""))
    if "lost" in records.verdicts.values():
        raise UserError(f"some episodes were lost to outages, which {log} names. --resume plays them again")
    if "kept" not in records.verdicts.values():
        raise UserError(f"no episode was kept. {log} holds them all")


if __name__ == "__main__":
    launch(main, Args)
