"""Asynchronous reinforcement learning for a terminal agent.

A model works on a task by typing into a terminal in a sandbox, and the task's tests score the result. Episodes take
from seconds to half an hour, so nobody waits for a whole batch: engines keep playing, the trainers take the first B
groups to finish, and new weights reach the engines in the middle of their replies.

    A_i  = r_i - the mean reward of the group's other episodes       (those lost to an outage are left out of both)
    loss = -mean over sampled tokens of  min(p / p_sampler, C) * A_i * log p       (no gradient through the weight)

p_sampler is recorded as each token is drawn, so the weight is right however stale the token. An episode is one list
of ids that only grows, and the trainer scores exactly the ids that the engine saw.

This follows a SkyRL run of OpenThoughts-Agent with Harbor's Terminus-2 agent. We differ in keeping ids rather than
text, in correcting for staleness, and in delaying groups rather than dropping them; see docs/agent_rl.md.

    torchrun --nproc-per-node 8 agent_rl.py --config configs/agent_rl_one_node.yaml --data tasks/
    python agent_rl.py --oracle --data tasks/

Shapes: B groups in a step, G episodes in a group, T tokens, N sampled tokens, H heads, D head size, V vocabulary.
"""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import itertools
import json
import math
import os
import queue
import re
import signal
import sys
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from common import UserError, pretrained, ranks, sandbox, stopping, storage
from common.checkpoint import RunStore
from common.config import JsonObject, due_steps, is_interval, launch, require
from common.logging import Logger, performance, say, warn
from common.sandbox import Sandbox, SandboxBrokenError, SandboxError
from common.tasks import Task, fingerprint, read_tasks

if TYPE_CHECKING:  # Slow imports wait until they are needed, so that --help is quick.
    from transformers import PreTrainedConfig

Treatment = Literal["mask", "zero", "passthrough"]


@dataclass(frozen=True)
class Args:
    """Asynchronous reinforcement learning for a terminal agent."""

    model: str | None = None
    """Hub id, folder or s3:// prefix. Only --oracle needs none."""
    config: str | None = None
    """YAML file of settings, or a preset's name, such as demo/agent_rl. Flags override it."""

    data: str | None = None
    """Harbor tasks: a folder of them or a single one, Parquet, an s3:// prefix or a hub data set."""
    data_split: str | None = None
    """Split of Parquet --data, where it has several. Default: train."""
    eval_data: str | None = None
    """Held-out tasks, in any form that --data takes."""
    eval_split: str | None = None
    """Split of Parquet --eval-data, where it has several. Default: the one that is not train."""
    task_variables: tuple[str, ...] = ()
    """Environment variables that a task.toml may read as ${NAME}."""
    reward_key: str = "reward"
    """The entry of a reward.json that is the reward."""

    sandbox: str = "local"
    """local (bubblewrap), docker, podman, or one of Harbor's environments, such as harbor:daytona."""
    sandbox_cpus: float | None = None
    """Default: the task's. The local sandbox cannot limit it."""
    sandbox_memory_mb: int | None = None
    """Default: the task's."""
    sandbox_storage_mb: int | None = None
    """Default: the task's. The docker sandbox cannot limit it."""

    prompt_template: str | None = None
    """Text file holding the first message, with {instruction} and {terminal_state}. Other braces are doubled."""
    chat_template: str | None = None
    """Jinja file to use in place of the model's template. The export keeps it."""
    chat_template_kwargs: JsonObject = field(default_factory=dict)
    """Template variables, such as '{"enable_thinking": false}'."""
    response_prefix: str = ""
    """Text that begins every reply. It is parsed with the reply, and not trained."""
    strict_parser: bool = False
    """Repair nothing, and reject a reply for any warning."""
    max_turns: int | None = None
    """Most replies in an episode, after which it is verified as usual."""
    max_length: int | None = None
    """Most tokens in an episode. Default: the model's context, up to 32768."""
    max_new_tokens: int = 8192
    """Most tokens in a reply."""
    temperature: float = 1.0
    """The trainer divides its logits by it too."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int = 0
    """Sample from only this many tokens; 0 for all."""

    agent_timeout: float | None = None
    """Seconds for all of an episode's turns, waits for the engine included. Default: the task's."""
    verifier_timeout: float | None = None
    """Seconds for the task's tests. Default: the task's."""
    sandbox_timeout: float = 60
    """Seconds after which a sandbox that does not answer has hung."""
    error_treatments: JsonObject = field(default_factory=dict)
    """Changes to TREATMENTS, by error class, such as '{"AgentTimeoutError": "passthrough"}'."""
    default_treatment: Treatment = "zero"
    """For the errors that have no other."""
    final_errors: tuple[str, ...] = (
        *("AgentTimeoutError", "ContextLengthExceededError", "VerifierTimeoutError", "VerifierOutputParseError"),
        *("RewardFileNotFoundError", "RewardFileEmptyError", "SandboxBrokenError", "EnvironmentBuildError"),
    )
    """Error classes that are not retried."""
    max_retries: int = 3
    """Times that an episode is played again, in a new sandbox, after any other error."""
    retry_wait: float = 60
    """Seconds before the first retry."""
    retry_multiplier: float = 2
    """Each further wait is this many times longer ..."""
    max_retry_wait: float = 600
    """... up to this."""
    max_masked_share: float = 0.9
    """Stop when more than this share of the latest episodes (8 groups' worth, and at least 64) was masked."""

    group_size: int = 16
    """G: episodes per task."""
    min_group_size: int = 2
    """A group with fewer unmasked episodes is not learnt from."""
    loss_reduction: Literal["token_mean", "sequence_mean"] = "token_mean"
    """A mean over the batch's sampled tokens, or a mean over episodes of each one's mean."""
    correction: Literal["tis", "none", "clip", "rollout_is"] = "tis"
    """For stale tokens: weigh by the capped ratio to the sampler, do nothing, clip that ratio, or drop its outliers."""
    tis_cap: float = 2.0
    """C: the largest weight under tis."""
    clip_epsilon: float = 0.2
    """Under clip and rollout_is, the ratio may fall to 1 minus this ..."""
    clip_epsilon_high: float | None = None
    """... and rise to 1 plus this. Default: --clip-epsilon."""
    shuffle_rewards: bool = False
    """A control that should not learn: deal each group's advantages to its episodes at random."""

    engine_ranks: int = 0
    """The last this many ranks sample, and the others train. With 0, every rank does both in turn."""
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """The sampler. auto is vLLM if it is installed."""
    max_staleness: int = 12
    """S: steps by which sampling may run ahead of training. 0 is synchronous."""
    max_groups: int | None = None
    """W: most groups under way, from B to (S + 1) B. Default: the latter."""
    max_episodes: int = 64
    """Most episodes, and so sandboxes, at once, over all engines."""
    max_active: int = 32
    """Most replies that an engine writes at once."""
    max_batched_tokens: int = 16384
    """Most tokens in one of an engine's forwards."""
    engine_memory_gib: float | None = None
    """Memory for each engine's KV cache. Default: 40 on a GPU, 1 on a CPU."""
    engine_timeout: float = 1800
    """Seconds of silence, start-up included, after which an engine counts as dead."""
    vllm_options: JsonObject = field(default_factory=dict)
    """Further arguments of vllm.LLM, such as '{"enable_prefix_caching": false}'."""

    batch_size: int = 128
    """B: tasks per step, over all ranks."""
    epochs: int = 10
    """Passes over the tasks, each in a new order. What does not fill a batch is left out of that epoch."""
    max_steps: int | None = None
    """Train for this many steps instead of --epochs."""
    lr: float = 1e-5
    """Peak learning rate."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "constant"
    """Shape after the warm-up. Cosine and linear end at 0."""
    warmup_ratio: float = 0.0
    """Share of the steps, rounded up, over which the rate rises from 0."""
    weight_decay: float = 0.0
    """AdamW's decay. Biases and norms are exempt."""
    adam_beta1: float = 0.9
    """Decay of Adam's mean gradient."""
    adam_beta2: float = 0.999
    """Decay of Adam's mean squared gradient."""
    adam_epsilon: float = 1e-8
    """Added to Adam's denominator."""
    max_grad_norm: float = 10.0
    """Clip the global gradient norm to this; inf for no clipping."""
    seed: int = 0
    """Seeds the task order and the engines. Timing decides the rest, so no two runs are the same."""

    micro_batch_size: int = 1
    """Episodes per forward on each rank. It changes speed and memory, not the loss."""
    reshard_after_forward: bool = True
    """Off keeps each layer whole from its forward pass to its backward pass: more memory, less traffic."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Type of the computation and the export; auto is bf16 on CUDA, else fp32. Master weights are always fp32."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass rather than store its activations."""
    shard_size: int | None = None
    """HSDP: shard over groups of this many ranks and replicate across groups. Default: shard over all."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    collective_timeout: float = 600
    """Seconds that a rank waits for the others within a step. Downloads, tokenising and saving have no limit."""

    eval_every: float | Literal["epoch"] = 0
    """A step count, a share of the run (below 1), epoch, or 0 for none. The last step is always evaluated."""
    eval_at_start: bool = False
    """Also evaluate before the first step."""
    eval_samples: int | None = None
    """Episodes per held-out task. Default: --group-size."""
    eval_temperature: float | None = None
    """Default: --temperature."""
    eval_agent_timeout: float | None = None
    """Default: --agent-timeout."""
    eval_only: bool = False
    """Evaluate --model on --eval-data and stop."""
    oracle: bool = False
    """Run and verify the reference solution of each task in --data, and stop. Check new tasks this way first."""
    dry_run: bool = False
    """Check the settings and the data, show an example and the step count, and load no weights."""

    output_dir: str = "runs/agent-rl"
    """Folder for metrics, checkpoints and the final model."""
    s3_output: str | None = None
    """s3:// prefix that mirrors the output folder."""
    resume: bool = False
    """Continue from the newest complete checkpoint, local or on S3, or start afresh if there is none."""
    save_every: float | Literal["epoch"] = 5
    """As --eval-every. The last step is always saved."""
    save_at_start: bool = False
    """Also save before the first step."""
    save_optimizer: bool = True
    """At each save, write a checkpoint that --resume can continue from."""
    keep_checkpoints: int = 2
    """Checkpoints to keep, locally and on S3; 0 keeps all."""
    export: bool = True
    """Write the final weights to model/, for from_pretrained."""
    export_every_save: bool = False
    """At each save, also write such a folder to exports/step-N/."""
    hub_repo: str | None = None
    """Upload each export to checkpoints/step_N in this model repository, which is made if need be."""
    hub_branch: str = "main"
    """Its branch."""
    hub_private: bool = True
    """Whether a repository that has to be made is private."""
    log_every: int = 1
    """Steps between reports to the terminal and W&B. metrics.jsonl gets every step."""
    logged_tasks: int = 8
    """Tasks of each step whose messages go to samples.jsonl. The rest get a line without; evaluations go whole."""
    wandb_project: str | None = None
    """Log to this W&B project. The key and host come from WANDB_API_KEY and WANDB_BASE_URL."""
    wandb_entity: str | None = None
    """W&B team or user."""
    wandb_name: str | None = None
    """W&B run name."""

    compile: bool = False
    """Compile each layer and the head: faster steps on a GPU, after a minute or so of compiling."""
    s3_timeout: float = 3600
    """Seconds for which a failed upload is tried again, while training goes on."""

    def __post_init__(self) -> None:
        sizes = "sandbox_cpus sandbox_memory_mb sandbox_storage_mb max_turns max_length max_new_tokens max_episodes"
        sizes += " max_active max_batched_tokens batch_size epochs max_steps micro_batch_size shard_size eval_samples"
        seconds = "agent_timeout eval_agent_timeout verifier_timeout sandbox_timeout engine_timeout collective_timeout"
        scales = "tis_cap engine_memory_gib adam_epsilon log_every temperature"
        require(self, f"{sizes} {seconds} {scales}", lambda x: 0 < x < math.inf, "above 0")
        require(self, "max_grad_norm", lambda x: x > 0, "above 0")
        rest = "top_k eval_temperature max_retries retry_wait retry_multiplier max_retry_wait engine_ranks"
        rest += " max_staleness clip_epsilon clip_epsilon_high lr weight_decay seed keep_checkpoints logged_tasks"
        require(self, rest, lambda x: 0 <= x < math.inf, "0 or more")
        require(self, "warmup_ratio max_masked_share", lambda x: 0 <= x <= 1, "from 0 to 1")
        require(self, "top_p", lambda x: 0 < x <= 1, "above 0 and at most 1")
        require(self, "adam_beta1 adam_beta2", lambda x: 0 <= x < 1, "at least 0 and below 1")
        require(self, "group_size min_group_size", lambda x: x >= 2, "at least 2, for rewards to be compared")
        require(self, "min_group_size", lambda x: x <= self.group_size, "at most --group-size")
        require(self, "max_groups", lambda x: 1 <= x / self.batch_size <= self.max_staleness + 1, "from B to (S + 1) B")
        kinds = re.compile(r"local|docker|podman|harbor:.+")
        require(self, "sandbox", lambda x: bool(kinds.fullmatch(x)), "local, docker, podman or harbor:TYPE")
        treatments = ("mask", "zero", "passthrough")
        require(self, "error_treatments", lambda x: all(t in treatments for t in x.values()), f"any of {treatments}")
        require(self, "eval_every save_every", is_interval, "a whole number of steps, a share below 1, or epoch")
        require(self, "s3_output", storage.is_s3, "an s3:// prefix")
        require(self, "s3_timeout", lambda x: x >= 0, "0 or more")
        require(self, "output_dir", lambda x: "://" not in x, "a local folder (--s3-output mirrors it)")
        if not self.sandbox.startswith("harbor:"):  # Whose providers bring error classes of their own.
            names = *globals(), *dir(sandbox), *dir(builtins), *TREATMENTS
            known = {name for name in names if name.endswith("Error")}
            require(self, "error_treatments final_errors", lambda x: {*x} <= known, "known error classes")
        if self.oracle and self.eval_only:
            raise UserError("--oracle runs the tasks of --data, and does not go with --eval-only")
        if (self.eval_data if self.eval_only else self.data) is None:
            raise UserError("--eval-only needs --eval-data" if self.eval_only else "training and --oracle need --data")
        if self.model is None and not self.oracle:
            raise UserError("everything but --oracle needs --model")


# ---- The method: advantages, the loss, and how far sampling may run ahead ----


@dataclass
class Episode:
    task: int
    split: str = "train"  # Or "eval".
    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # [T] through the last sampled one
    sampled: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))  # [N] indices into tokens
    logprobs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))  # [N] the sampler's
    versions: list[tuple[int, int]] = field(default_factory=list)  # Updates behind each reply's first and last token.
    messages: list[dict[str, str]] = field(default_factory=list)
    parse_errors: int = 0
    reward: float | None = None  # None if masked.
    error: str | None = None
    note: str = ""  # The error's message, or the end of the verifier's output.
    retries: int = 0
    advantage: float = 0.0


Group = list[Episode]


def leave_one_out(rewards: list[float | None], fewest: int) -> list[float]:  # [G] -> [G]
    """Each reward less the mean of the others. A masked episode neither gets an advantage nor affects one."""
    valid = [reward for reward in rewards if reward is not None]
    if len(valid) < fewest or min(valid) == max(valid):
        return [0.0] * len(rewards)
    return [0.0 if reward is None else reward - (sum(valid) - reward) / (len(valid) - 1) for reward in rewards]


def token_losses(
    logprobs: Tensor, old: Tensor, sampler: Tensor, advantages: Tensor, args: Args
) -> tuple[Tensor, Tensor]:  # [N] each -> the losses, and whether the clip acted
    """A batch makes one update, so `old` is `logprobs` detached. Only under `clip` is the clipped ratio not 1."""

    def ratio_of(new: Tensor, base: Tensor) -> Tensor:
        return (new - base).clamp(-20, 20).exp()

    low = 1 - args.clip_epsilon
    high = 1 + (args.clip_epsilon if args.clip_epsilon_high is None else args.clip_epsilon_high)
    if args.correction == "rollout_is":
        weight = ratio_of(logprobs.detach(), sampler)
        inside = (low < weight) & (weight < high)
        return -weight * inside * advantages * logprobs, ~inside
    ratio = ratio_of(logprobs, sampler if args.correction == "clip" else old)
    plain, clipped = ratio * advantages, ratio.clamp(low, high) * advantages
    weight = ratio_of(old, sampler).clamp(max=args.tis_cap) if args.correction == "tis" else torch.ones_like(old)
    return -weight * torch.minimum(plain, clipped), clipped < plain


def loss_weights(lengths: list[int], reduction: str) -> list[float]:  # [B G] -> [B G]
    """What each of an episode's tokens counts for. Fixed before the batch is split, so the split does not matter."""
    if reduction == "token_mean":
        return [1 / max(1, sum(lengths))] * len(lengths)
    return [1 / (len(lengths) * max(1, length)) for length in lengths]


def capacity(step: int, accepted: int, running: int, args: Args) -> int:
    """Groups that may start while `step` is being worked on: only as many as the next S + 1 steps will train on."""
    most = args.max_groups or (args.max_staleness + 1) * args.batch_size
    return min(most - running, (args.max_staleness + step) * args.batch_size - accepted - running)


def learning_rate(done: int, total: int, peak: float, warmup_ratio: float, schedule: str) -> float:
    """The rate for the update that follows `done` others."""
    warmup = math.ceil(warmup_ratio * total)
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / (total - warmup)
    return peak * {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[schedule]


# ---- The agent: what it is told, how its replies are read, and its terminal ----

PROMPT = """\
You are working in a Linux terminal, which you control by typing. Reply with one JSON object and nothing else:

{{
  "analysis": "What the screen shows, and what is left to do.",
  "plan": "What you will type next, and why.",
  "commands": [{{"keystrokes": "ls -l\\n", "duration": 0.5}}],
  "task_complete": false
}}

- Keep the fields in this order. The list of commands may be empty.
- Keystrokes are typed exactly as given, so end a shell command with \\n. Only the last command may lack it.
- To press a key, give its tmux name alone, such as C-c, C-d, Escape or Up, and make it the last command.
- After each command, its duration passes: seconds, up to 60. Nothing waits for a program, and nothing stops it. To
  wait longer, send empty keystrokes.
- Set task_complete to true when the task is done. You will be asked to confirm.

Your task:
{instruction}

{terminal_state}
"""
SCREEN, NEW_OUTPUT = "Current Terminal Screen:", "New Terminal Output:"
CONFIRM = "Is the task really done? It cannot be changed afterwards. To finish, set task_complete to true again."
TOO_LONG = "Your reply ran past the token limit, so nothing was typed. Send a shorter one."
REJECTED = "Nothing was typed, because {}. Reply with one JSON object in the required form."
FAULTS = {
    "no_object": "the reply holds no complete JSON object",
    "invalid_json": "the reply is not valid JSON",
    "missing_field": "analysis, plan or commands is missing",
    "commands_type": "commands is not a list",
    "bad_command": "a command is not an object with a keystrokes string",
    "text_before": "there is text before the JSON object",
    "text_after": "there is text after the JSON object",
    "field_order": "the fields are not in the order analysis, plan, commands",
    "field_type": "analysis or plan is not a string",
    "complete_type": "task_complete is not true or false",
    "duration_missing": "a command has no duration",
    "duration_type": "a duration is not a number",
    "unknown_command_field": "a command has a field other than keystrokes and duration",
    "no_newline": "a command other than the last does not end with a newline",
    "repaired": "the JSON had to be repaired",
}


class Reply(NamedTuple):
    error: str | None = None  # This and the warnings are keys of FAULTS.
    warnings: tuple[str, ...] = ()
    commands: tuple[tuple[str, float], ...] = ()  # Keystrokes, seconds.
    complete: bool = False


def parse_reply(text: str, strict: bool) -> Reply:
    reply = parse_object(text)
    if strict or not reply.error:
        return Reply(reply.warnings[0]) if strict and reply.warnings else reply
    closed = text + "}" * (text.count("{") - text.count("}"))
    shallow = (match[0] for match in re.finditer(r"\{(?:[^{}]++|\{[^{}]*+\})*+\}", text))  # Nested two deep at most.
    for repair in (closed, next((part for part in shallow if as_json(part) is not None), "")):
        if not (repaired := parse_object(repair)).error:
            return repaired._replace(warnings=(*repaired.warnings, "repaired"))
    return reply


def parse_object(text: str) -> Reply:
    if (span := first_object(text)) is None:
        return Reply("no_object")
    if (fields := as_json(text[span])) is None:
        return Reply("invalid_json")
    required = ["analysis", "plan", "commands"]
    if not fields.keys() >= {*required}:
        return Reply("missing_field")
    if not isinstance(commands := fields["commands"], list):
        return Reply("commands_type")
    flag = fields.get("task_complete")
    complete = flag.lower() in ("true", "1", "yes") if isinstance(flag, str) else bool(flag)
    is_bad = not all(isinstance(command, dict) and isinstance(command.get("keystrokes"), str) for command in commands)
    if is_bad and not complete:
        return Reply("bad_command")
    commands = [] if is_bad else commands
    durations = [command.get("duration", 1.0) for command in commands]
    valid = [isinstance(duration, float) and not math.isnan(duration) for duration in durations]
    warnings = {
        "text_before": text[: span.start].strip(),
        "text_after": text[span.stop :].strip(),
        "field_order": [name for name in fields if name in required] != required,
        "field_type": not (isinstance(fields["analysis"], str) and isinstance(fields["plan"], str)),
        "complete_type": not isinstance(flag, bool | str | None),
        "bad_command": is_bad,
        "duration_missing": any("duration" not in command for command in commands),
        "duration_type": not all(valid),
        "unknown_command_field": any(command.keys() - {"keystrokes", "duration"} for command in commands),
        "no_newline": any(command["keystrokes"][-1:] not in ("", "\n") for command in commands[:-1]),
    }
    seconds = (duration if is_valid else 1.0 for duration, is_valid in zip(durations, valid, strict=True))
    timed = zip((command["keystrokes"] for command in commands), seconds, strict=True)
    return Reply(None, tuple(name for name, applies in warnings.items() if applies), tuple(timed), complete)


def first_object(text: str) -> slice | None:
    """The first balanced pair of braces, passing over strings and escaped characters."""
    depth = start = 0
    for match in re.finditer(r'\\.|"(?:\\.|[^"\\])*+"?|[{}]', text, re.DOTALL):
        if match[0] == "{":
            depth, start = depth + 1, start if depth else match.start()
        elif match[0] == "}" and depth and (depth := depth - 1) == 0:
            return slice(start, match.end())
    return None


def as_json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=float)


def shortened(text: str, most_bytes: int = 10_000) -> str:
    if len(data := text.encode()) <= most_bytes:
        return text
    head, tail = (part.decode(errors="ignore") for part in (data[: most_bytes // 2], data[-(most_bytes // 2) :]))
    return f"{head}\n[... {len(data) - len((head + tail).encode())} bytes left out ...]\n{tail}"


class Terminal:
    """One tmux pane, which lives as long as its sandbox or until the agent leaves the shell."""

    TMUX, ROWS = f"tmux -u -f /dev/null -S {sandbox.CONTROL}/tmux", 40
    KEYS = "Enter|Escape|B?Tab|B?Space|Up|Down|Left|Right|Home|End|IC|DC|Insert|Delete|[NP]Page|Page(Up|Down)|Pg(Up|Dn)"
    KEY_NAME = re.compile(rf"([CMS]-)*({KEYS}|F[1-9]|F1[0-2])|([CM]-)+[\w@\[\]\\^]", re.ASCII)

    def __init__(self, box: Sandbox) -> None:
        self.box, self.previous, self.is_open = box, "", True

    async def open(self) -> None:
        options = r"set -g history-limit 10000 \; set -g default-terminal xterm-256color \; set -g status off"
        start = rf"{self.TMUX} {options} \; new-session -d -x 160 -y {self.ROWS} bash --login || exit"
        wait = f"for _ in {{1..200}}; do [[ $({self.TMUX} capture-pane -p) ]] && break; sleep 0.05; done"  # A prompt.
        if (outcome := await self.box.exec(f"{start}; {wait}")).exit_code != 0:
            raise sandbox.EnvironmentStartError(f"tmux did not start: {sandbox.last_words(outcome.stdout)}")

    async def type(self, keys: str) -> None:
        if self.KEY_NAME.fullmatch(keys):
            await self.tmux(f"send-keys '{keys}'")
        elif keys:  # Pasted, since send-keys fails on long text or a leading dash, and swallows a last semicolon.
            await self.tmux(r"load-buffer - \; paste-buffer -d -r", keys.encode(errors="replace"))

    async def observe(self) -> str:
        """What is new since the last look, from the line where that ended; or, if that cannot be told, the screen."""
        whole = await self.tmux("capture-pane -p -S -")
        before, self.previous = self.previous, whole.strip()
        if before and (new := whole.partition(before)[2].rstrip()):
            return shortened(f"{NEW_OUTPUT}\n" + before.rpartition("\n")[2] + new)
        return shortened(f"{SCREEN}\n" + "\n".join(whole.split("\n")[-self.ROWS - 1 :]).rstrip())

    async def tmux(self, command: str, stdin: bytes = b"") -> str:
        tmux = f"timeout -s KILL {self.box.patience / 2} {self.TMUX}"  # If the agent freezes it, that is no outage.
        if (outcome := await self.box.exec(f"{tmux} {command}", stdin=stdin)).exit_code != 0:
            if (await self.box.exec(f"{tmux} has-session")).exit_code == 0:
                raise SandboxBrokenError(f"tmux {command}: {sandbox.last_words(outcome.stdout)}")
            self.is_open = False
        return outcome.stdout.decode(errors="replace")


# Takes the next user message. Gives the reply to parse, or None if it ran past the token limit.
Speaker = Callable[[str], Awaitable[str | None]]


async def act(
    speak: Speaker,
    box: Sandbox,
    template: str,
    episode: Episode,
    args: Args,
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """The Terminus-2 protocol. It ends when the agent has confirmed that it is done, or left, or has no turns left."""
    await (terminal := Terminal(box)).open()
    deadline, is_confirming = clock() + box.task.agent_seconds, False

    async def in_time(work: Awaitable[Any]) -> Any:  # Not around the sandbox's calls: if those hang, it is an outage.
        future = asyncio.ensure_future(work)
        try:
            while not future.done():
                if (left := deadline - clock()) <= 0:
                    raise AgentTimeoutError(f"not done after {box.task.agent_seconds:g} s")
                await asyncio.wait([future], timeout=max(left, 0.1))
            return future.result()
        finally:
            future.cancel()

    message = template.format(instruction=box.task.instruction, terminal_state=await terminal.observe())
    for _ in range(args.max_turns or sys.maxsize):
        if (text := await in_time(speak(message))) is None:
            message = TOO_LONG
            continue
        if (reply := parse_reply(text, args.strict_parser)).error:
            message, episode.parse_errors = REJECTED.format(FAULTS[str(reply.error)]), episode.parse_errors + 1
            continue
        for keys, seconds in reply.commands:
            until = time.monotonic() + min(seconds, 60)
            await terminal.type(keys)
            if not terminal.is_open:
                return
            await in_time(asyncio.sleep(max(0, until - time.monotonic())))
        if reply.complete and is_confirming:
            return
        is_confirming, warnings = reply.complete, "".join(f"Warning: {FAULTS[name]}.\n" for name in reply.warnings)
        message = warnings + await terminal.observe() + (f"\n\n{CONFIRM}" if is_confirming else "")
        if not terminal.is_open:
            return


# ---- Tokens: ids go in and ids come out. Text is decoded only to be parsed ----


class Chat:
    """What the model's template puts around a user message, learnt once from a made-up conversation."""

    def __init__(self, folder: Path, args: Args) -> None:
        self.tokenizer, self.prefix = pretrained.load_tokenizer(folder, args.chat_template), args.response_prefix
        self.template, context = read_prompt_template(args), load_config(folder).max_position_embeddings
        if (length := args.max_length or min(context, 32768)) > context:
            raise UserError(f"--max-length {length} is more than the model's context of {context}")
        self.max_length, added = length, self.tokenizer.added_tokens_decoder
        # Not only the special ones: Qwen's <think> and <tool_call> are not marked as such.
        self.controls = {i: t.content for i, t in added.items() if t.special or re.fullmatch(r"<.+>|\[.+\]", t.content)}

        def render(*contents: str) -> str:
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
            options: Any = args.chat_template_kwargs | {"add_generation_prompt": True}
            try:
                return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
            except Exception as error:  # A template is a program, and may raise anything.
                raise UserError(f"the chat template failed (--chat-template FILE replaces it): {error}") from error

        self.first, self.later = render("USERTEXT"), render("Hi", "REPLYTEXT", "USERTEXT").partition("REPLYTEXT")[2]
        ends = [(self.later.index(token), i) for i, token in self.controls.items() if token in self.later]
        if not ends or self.first.count("USERTEXT") != 1 or self.later.count("USERTEXT") != 1:
            raise UserError("the chat template must show each message once, and end a reply with a special token")
        at, self.end_of_turn = min(ends)
        self.later, generation = self.later[at:], folder / "generation_config.json"
        listed: Any = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
        self.stops = {self.end_of_turn, self.tokenizer.eos_token_id, *np.ravel(listed).tolist()} - {None}
        opening = self.first.partition("USERTEXT")[2]
        self.opens_reasoning = opening.rstrip().endswith("<think>")
        if "<think>" in opening and "<think>" in self.prefix:
            raise UserError(f"--response-prefix opens a <think> block, and so does the template: {opening!r}")
        if "\\n" in self.prefix and "\n" not in self.prefix:
            warn("--response-prefix has a backslash and an n, not a newline; in YAML, put it in double quotes")

    def user_turn(self, text: str, last_token: int | None) -> list[int]:
        """The ids from the end of a reply, or from the start, to where the model goes on."""
        head, _, tail = (self.first if last_token is None else self.later).partition("USERTEXT")
        tail += self.prefix
        ids = self.encode(head + text + tail)
        # The control tokens of `head` come first and those of `tail` last. Any between were spelt by the terminal.
        found = [index for index, token in enumerate(ids) if token in self.controls]
        before, after = (sum(token in self.controls for token in self.encode(part)) for part in (head, tail))
        for index in reversed(found[before : len(found) - after]):
            ids[index : index + 1] = [i for character in self.controls[ids[index]] for i in self.encode(character)]
        return ids[1:] if last_token == self.end_of_turn else ids  # A reply that was cut off gets its end from us.

    def opening(self, task: Task) -> list[int]:
        """A task's first prompt, as if the screen were blank."""
        return self.user_turn(self.template.format(instruction=task.instruction, terminal_state=SCREEN).strip(), None)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def without_reasoning(self, reply: str) -> str:
        is_reasoning = self.opens_reasoning or reply.lstrip().startswith("<think>")
        return reply.partition("</think>")[2] if is_reasoning else reply


def read_prompt_template(args: Args) -> str:
    try:
        path = args.prompt_template and Path(args.prompt_template).expanduser()
        template = path.read_text(encoding="utf-8-sig") if path else PROMPT
        filled = template.format(instruction="\0", terminal_state="\1")
    except (OSError, ValueError, LookupError, AttributeError) as error:
        raise UserError(f"--prompt-template {args.prompt_template} (are its braces doubled?): {error!r}") from error
    if not ("\0" in filled and "\1" in filled):
        raise UserError(f"--prompt-template {args.prompt_template} needs both {{instruction}} and {{terminal_state}}")
    return template


@dataclass(eq=False)
class Request:
    """A reply being written. After new weights arrive it goes on from `tokens`, with what is left of its budget."""

    tokens: list[int]  # The prompt, and the reply so far.
    budget: int
    temperature: float
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    done: Future[None] = field(default_factory=Future)


def speaker(episode: Episode, chat: Chat, submit: Callable[[Request], None], args: Args) -> Speaker:
    """The policy's side of an episode. It only ever appends, so each prompt is a prefix of the ids that are trained."""
    temperature = args.temperature
    if episode.split == "eval" and args.eval_temperature is not None:
        temperature = args.eval_temperature

    async def speak(message: str) -> str | None:
        episode.messages.append({"role": "user", "content": (message := message.strip())})
        prompt = episode.tokens.tolist()
        prompt += chat.user_turn(message, prompt[-1] if prompt else None)
        if (start := len(prompt)) >= chat.max_length:
            raise ContextLengthExceededError(f"{start} tokens leave no room for a reply within {chat.max_length}")
        submit(request := Request(prompt, min(args.max_new_tokens, chat.max_length - start), temperature))
        await asyncio.wrap_future(request.done)
        episode.tokens = np.array(request.tokens, np.int32)
        episode.sampled = np.append(episode.sampled, np.arange(start, len(request.tokens), dtype=np.int32))
        episode.logprobs = np.append(episode.logprobs, np.array(request.logprobs, np.float32))
        episode.versions.append((request.versions[0], request.versions[-1]))
        is_whole = request.tokens[-1] in chat.stops
        text = chat.prefix + str(chat.tokenizer.decode(request.tokens[start : -1 if is_whole else None]))
        episode.messages.append({"role": "assistant", "content": text})
        return chat.without_reasoning(text) if is_whole else None

    return speak


# ---- Rewards and failures ----


class AgentTimeoutError(SandboxError): ...


class ContextLengthExceededError(SandboxError): ...


class VerifierTimeoutError(SandboxError): ...


class RewardFileNotFoundError(SandboxError): ...


class RewardFileEmptyError(SandboxError): ...


class VerifierOutputParseError(SandboxError): ...


# mask         Not the policy's doing: outside the baseline and the logged reward, with no gradient.
# zero         Reward 0 inside the baseline. Its tokens are discarded, so it only raises its siblings.
# passthrough  Verified anyway and trained as usual; with reward 0 if there can be no verdict.
TREATMENTS: dict[str, Treatment] = {
    "AgentEnvironmentTimeoutError": "mask",
    "ConnectionError": "mask",  # A sandbox killed from outside is one.
    "DaytonaError": "mask",
    "EnvironmentStartError": "mask",
    "NetworkError": "mask",
    "RewardFileEmptyError": "mask",
    "RewardFileNotFoundError": "mask",
    "AgentTimeoutError": "zero",
    "ContextLengthExceededError": "zero",
    "SandboxBrokenError": "zero",
}


def classify(error: BaseException, args: Args) -> tuple[Treatment, bool]:
    """The treatment of the error's nearest listed class, or else of its cause's; and whether to try again."""
    names = [kind.__name__ for link in (error, error.__cause__) for kind in type(link).__mro__]
    treatments = TREATMENTS | args.error_treatments
    treatment = next((treatments[name] for name in names if name in treatments), args.default_treatment)
    return treatment, not {*names} & {*args.final_errors}


def retry_delay(retries: int, args: Args) -> float:
    return min(args.retry_wait * args.retry_multiplier**retries, args.max_retry_wait)


async def verify(box: Sandbox, args: Args) -> tuple[float, str]:
    """Run the tests beside whatever the agent left running. Returns the reward, and the end of their output."""
    await box.upload(box.task.folder / "tests", "/tests")
    # Any reward that is there is forged. And on a full disk the real one would be empty, and so masked.
    prepare = "rm -rf /logs/verifier && mkdir -p /logs/verifier"
    prepare += " && head -c 65536 /dev/zero >/logs/.room && rm /logs/.room"
    if (outcome := await box.exec(prepare)).exit_code != 0:
        raise SandboxBrokenError(sandbox.last_words(outcome.stdout))
    outcome = await box.exec("bash /tests/test.sh", box.task.verifier_seconds, variables=box.task.verifier_variables)
    note = sandbox.last_words(outcome.stdout)
    if outcome.stopped_by:
        raise VerifierTimeoutError(f"not done after {box.task.verifier_seconds:g} s. {note}")
    read = "for kind in json txt; do f=/logs/verifier/reward.$kind; [ -f $f ] && echo $kind && cat $f && break; done"
    kind, _, text = (await box.exec(read)).stdout.decode(errors="replace").partition("\n")
    if not text:
        raise RewardFileEmptyError(note) if kind else RewardFileNotFoundError(note)
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if math.isfinite(reward := float(as_json(text)[args.reward_key] if kind == "json" else text)):
            return reward, note
    expected = f"an object with the number {args.reward_key!r} (--reward-key)" if kind == "json" else "a number"
    raise VerifierOutputParseError(f"reward.{kind} must be {expected}, not {text!r:.100}")


Player = Callable[[Sandbox, Episode], Awaitable[None]]


async def play(player: Player, task: Task, blank: Episode, args: Args) -> Episode:
    """One episode, with its retries. Only a SandboxError is caught: our own bugs end the run."""
    for retries in itertools.count():
        episode, failure = Episode(blank.task, blank.split, retries=retries), None
        box = sandbox.create(task, args.sandbox, args.sandbox_timeout)
        try:
            await box.start()
            try:
                await player(box, episode)
            except SandboxError as error:
                if classify(failure := error, args)[0] != "passthrough":
                    raise
            episode.reward, episode.note = await verify(box, args)
        except SandboxError as error:
            is_outage = classify(error, args)[1]
            failure = error if failure is None or is_outage else failure  # Passed through, but with no verdict.
        finally:
            await box.stop()
        if failure is None:
            break
        treatment, is_retried = classify(failure, args)
        if is_retried and retries < args.max_retries:
            if retries == 0:
                warn(f"{task.path} will be retried after {type(failure).__name__}: {failure}")
            await asyncio.sleep(retry_delay(retries, args))
            continue
        named = failure.__cause__ if type(failure) is SandboxError else failure  # A provider's own error.
        episode.error, episode.note = type(named).__name__, str(failure)
        episode.reward = None if treatment == "mask" else episode.reward or 0.0
        if treatment != "passthrough":
            episode.sampled, episode.logprobs = episode.sampled[:0], episode.logprobs[:0]
        break
    return episode


async def run_solution(box: Sandbox, episode: Episode) -> None:
    """The oracle's turn. Whatever its exit code, the tests decide."""
    task = box.task
    await box.upload(task.folder / "solution", "/solution")
    outcome = await box.exec("bash /solution/solve.sh", task.agent_seconds, variables=task.solution_variables)
    episode.messages = [{"role": "user", "content": task.instruction}]
    episode.messages += [{"role": "assistant", "content": "bash /solution/solve.sh"}]
    episode.messages += [{"role": "user", "content": shortened(outcome.stdout.decode(errors="replace"))}]
    if outcome.stopped_by:
        raise AgentTimeoutError(f"not done after {task.agent_seconds:g} s")


def load_tasks(args: Args, held_out: bool) -> list[Task]:
    """With the flags' limits in place of their own."""
    source, split = (str(args.eval_data), args.eval_split) if held_out else (str(args.data), args.data_split)
    limits: dict[str, Any] = {"agent_seconds": (held_out and args.eval_agent_timeout) or args.agent_timeout}
    limits |= {"verifier_seconds": args.verifier_timeout, "cpus": args.sandbox_cpus}
    limits |= {"memory_mb": args.sandbox_memory_mb, "storage_mb": args.sandbox_storage_mb}

    def check(task: Task) -> None:
        sandbox.create(task, args.sandbox).check_task()

    found = read_tasks(source, split, held_out, args.task_variables, check, for_oracle=args.oracle)
    say(f"{source}: {len(found):,} tasks")
    return [dataclasses.replace(task, **{name: value for name, value in limits.items() if value}) for task in found]


# ---- Model: attention within each episode, and the head ----

# Families for which this file's attention and head give transformers' own log-probs. Recurrent layers, attention
# sinks and attention soft-caps would not. To add a family, name it here and run the tests.
MODEL_TYPES = "cohere cohere2 gemma gemma3_text granite llama mistral olmo2 olmo3 phi3 qwen2 qwen3 smollm3"
QUERY_CHUNK = 512  # Queries per explicit mask.
HEAD_CHUNK = 1024  # Positions per slice of logits.


class Segment(NamedTuple):
    """Tokens `start` to `end` of one sequence. A forward takes several, end to end and unpadded."""

    start: int
    end: int
    cache: Tensor | None = None  # The sampler's keys and values: [layers, 2, 1, H, most tokens, D]


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, segments: list[Segment], **options: Any
) -> tuple[Tensor, None]:  # [1, H, T, D] -> [1, T, H, D]
    """Stands in for the model's attention. No path builds a T x T mask."""
    outputs, lengths = [], [end - start for start, end, _ in segments]
    pieces = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
    for (start, end, cache), queries, keys, values in zip(segments, *pieces, strict=True):
        if cache is not None:
            cache[module.layer_idx, ..., start:end, :] = torch.stack([keys, values])
            keys, values = cache[module.layer_idx, ..., :end, :]
        outputs.append(attend(queries, keys, values, options.get("sliding_window") or end, options["scaling"]))
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def attend(query: Tensor, key: Tensor, value: Tensor, window: int, scale: float) -> Tensor:
    """Causal attention for the sequence's last queries, each over the `window` keys that end at itself."""
    sdpa = functools.partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    count, end = query.size(2), key.size(2)
    if count == 1:
        return sdpa(query, key[:, :, -window:], value[:, :, -window:])
    if count == end <= window:
        return sdpa(query, key, value, is_causal=True)

    def masked(queries: Tensor, first: int) -> Tensor:
        q, k = slice(first, first + queries.size(2)), slice(max(0, first - window + 1), first + queries.size(2))
        distance = torch.arange(q.start, q.stop)[:, None] - torch.arange(k.start, k.stop)
        return sdpa(queries, key[:, :, k], value[:, :, k], ((distance >= 0) & (distance < window)).to(key.device))

    chunks = zip(query.split(QUERY_CHUNK, dim=2), itertools.count(end - count, QUERY_CHUNK))
    return torch.cat([checkpoint(masked, *chunk, use_reentrant=False) for chunk in chunks], dim=2)


def hidden_states(lm: Any, tokens: Tensor, segments: list[Segment]) -> Tensor:  # [T] -> [T, width]
    positions = torch.cat([torch.arange(start, end) for start, end, _ in segments]).to(tokens.device)
    inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
    return lm.model(**inputs, segments=segments, use_cache=False).last_hidden_state[0]


def logits_of(lm: Any, hidden: Tensor) -> Tensor:  # [N, width] -> [N, V] in fp32
    logits = lm.lm_head(hidden).float()
    if (scale := getattr(lm.config, "logit_scale", 1) / getattr(lm.config, "logits_scaling", 1)) != 1:
        logits = logits * scale
    if cap := getattr(lm.config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits


def chunked_logprobs(lm: Any, hidden: Tensor, targets: Tensor, temperature: float = 1) -> Tensor:
    """[N, width], [N, any] -> [N, any]. The backward pass recomputes each chunk's logits, so [N, V] never exists."""

    def logprobs(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = logits_of(lm, hidden)
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1).gather(-1, targets)

    score = torch.compile(logprobs, dynamic=True) if getattr(lm, "is_compiled", False) else logprobs
    chunks = zip(hidden.split(HEAD_CHUNK), targets.split(HEAD_CHUNK), strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])


class Policy(nn.Module):
    """The root that FSDP wraps. The head runs in here because its weights are whole only inside `forward`."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        # Dropout stays off, so that the policy that is scored is the one that sampled. Only the layers themselves are
        # marked as training, which is what activation checkpointing looks at.
        self.lm = with_our_attention(lm).eval()
        for layer in lm.model.layers:
            layer.training = True

    def forward(self, episodes: list[Episode], temperature: float, device: torch.device) -> Tensor:  # -> [N]
        """Log-probs of the sampled tokens, before top-p and top-k, as the engines report them."""
        starts = np.cumsum([0] + [len(episode.tokens) for episode in episodes[:-1]])
        columns = [e.tokens for e in episodes], [at + e.sampled for at, e in zip(starts, episodes, strict=True)]
        tokens, sampled = (torch.from_numpy(np.concatenate(column)).to(device, torch.long) for column in columns)
        hidden = hidden_states(self.lm, tokens, [Segment(0, len(episode.tokens)) for episode in episodes])
        logprobs = chunked_logprobs(self.lm, hidden[sampled - 1], tokens[sampled, None], temperature)
        return logprobs[:, 0].clone()  # FSDP warns of outputs that are views.


def load_config(folder: Path) -> PreTrainedConfig:
    """The model's config, if this file computes that model exactly."""
    from transformers import AutoConfig

    model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
    if model_type not in MODEL_TYPES.split():
        raise UserError(f"model type {model_type!r} is not among those checked here (MODEL_TYPES): {MODEL_TYPES}")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.rope_parameters.get("rope_type") in ("dynamic", "longrope"):
        raise UserError("this model's RoPE changes with the length of a forward, so the loss would depend on batching")
    if getattr(config, "use_bidirectional_attention", False):
        raise UserError("this model's attention is not causal")
    return config


# ---- Set-up, as in the other scripts: the process group, sharding and the optimizer ----


def with_our_attention(lm: Any) -> Any:
    from transformers import AttentionInterface

    name = f"cleanpost{id(attention)}"  # The registry is global; scripts are not.
    AttentionInterface.register(name, torch.compiler.disable(attention))  # Or --compile would trace each layout anew.
    lm.set_attn_implementation(name)
    return lm


def init_distributed(timeout_seconds: float) -> torch.device:
    """Join torchrun's process group, or make one of a single rank under plain python."""
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds), **alone)
    return device


def load_sharded(folder: Path, wrap: Callable[[Any], Any], args: Args, device: torch.device) -> Any:
    """Build the model with no weights, shard `wrap(model)`, and let each rank read its own slices from the files."""
    lm = pretrained.empty_model(folder, load_config(folder))
    if args.activation_checkpointing:
        lm.gradient_checkpointing_enable({"use_reentrant": False})
    root, lm.is_compiled = wrap(lm), args.compile
    for layer in lm.model.layers if args.compile else []:  # The layers share one graph, for all lengths.
        layer.forward = torch.compile(layer.forward, dynamic=True)
    for module in (*lm.model.layers, root):  # The root holds the embedding and the head, which may be one weight.
        shard(module, compute_dtype(args, device), args, device)

    buffers = dict(lm.named_buffers())  # Such as RoPE's frequencies: computed, not stored, and erased by to_empty.
    root.to_empty(device="cpu" if args.cpu_offload else device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(lm.get_submodule(owner), attribute, buffer.to(device))
    pretrained.read_weights(lm, folder)
    return root


def shard(module: nn.Module, dtype: torch.dtype, args: Args, device: torch.device) -> None:
    from torch.distributed import fsdp

    fsdp.fully_shard(
        module,
        mesh=device_mesh(device.type, args.shard_size or dist.get_world_size(), args.collective_timeout),
        mp_policy=fsdp.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        offload_policy=fsdp.CPUOffloadPolicy(device.type == "cuda") if args.cpu_offload else fsdp.OffloadPolicy(),
    )


@functools.cache
def device_mesh(device_type: str, shard_size: int, timeout_seconds: float) -> dist.DeviceMesh:
    replicas, left_over = divmod(dist.get_world_size(), shard_size)
    if left_over:
        raise UserError(f"--shard-size {shard_size} does not divide the {dist.get_world_size()} ranks")
    sizes = {"replicate": replicas, "shard": shard_size} if replicas > 1 else {"shard": shard_size}
    mesh = dist.init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():  # They do not inherit it.
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout_seconds), group)
    return mesh


def compute_dtype(args: Args, device: torch.device) -> torch.dtype:
    is_half = args.precision == "bf16" or (args.precision == "auto" and device.type == "cuda")
    return torch.bfloat16 if is_half else torch.float32


def make_optimizer(model: nn.Module, args: Args) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": args.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},  # Biases and norms.
    ]
    return torch.optim.AdamW(groups, args.lr, (args.adam_beta1, args.adam_beta2), args.adam_epsilon, fused=True)


def clip_gradients(parameters: Iterable[nn.Parameter], max_norm: float) -> float:
    """Clip by the norm over all shards, and return that norm as it was before."""
    grads: list[Any] = [parameter.grad for parameter in parameters]
    shards = [grad.to_local() for grad in grads]
    # Row by row, then in fp64. A CPU's fp32 norm of a whole matrix is off by 1e-5, differently for each sharding.
    squares = torch.cat([torch.linalg.vector_norm(shard, dim=-1).flatten() for shard in shards]).double().square().sum()
    dist.all_reduce(squares, group=grads[0].device_mesh.get_group("shard"))
    if not math.isfinite(norm := squares.sqrt().item()):
        raise UserError(f"the gradient norm is {norm}")
    if norm > max_norm:
        torch._foreach_mul_(shards, max_norm / norm)
    return norm


def update(optimizer: torch.optim.Optimizer, max_norm: float, *parts: Iterable[nn.Parameter]) -> dict[str, float]:
    """Clip each part's gradient and step, unless one is not finite. The ranks share the norms, and skip as one."""
    counts = optimizer.param_groups[0]
    try:
        norms = [clip_gradients(parameters, max_norm) for parameters in parts]
    except UserError as error:
        norms, counts["skipped"] = [], counts.get("skipped", 0) + 1
        if counts["skipped"] == 3:
            raise UserError(f"{error}, after two other updates in a row were skipped") from error
        warn(f"an update is skipped: {error}")
    else:
        counts["skipped"] = 0
        optimizer.step()
    optimizer.zero_grad()
    return {"grad_norm": norms[0], "skipped": 0} if norms else {"skipped": 1}


# ---- Engines: two samplers behind the same calls. Neither reads weights from a file ----

Weights = Iterator[tuple[str, Tensor]]
Shapes = tuple[tuple[str, torch.Size], ...]
Progress = list[tuple[Request, list[int], list[float]]]  # New tokens and their log-probs.


def uses_vllm(args: Args) -> bool:
    is_installed = importlib.util.find_spec("vllm") is not None
    if args.engine == "vllm" and not is_installed:
        raise UserError("--engine vllm, but vLLM is not installed: install cleanpost's vllm extra")
    chosen = is_installed and args.engine != "transformers"
    if chosen and args.temperature != 1 and (args.top_p < 1 or args.top_k) and not args.eval_only:
        raise UserError("vLLM cannot report log-probs after --temperature but before --top-p or --top-k: drop either")
    if args.vllm_options.keys() & {"tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"}:
        raise UserError("--vllm-options cannot spread an engine over ranks: each has one GPU")
    return chosen


def cache_bytes(args: Args, device: torch.device) -> int:
    return int((args.engine_memory_gib or (40 if device.type == "cuda" else 1)) * 2**30)


class VllmEngine:
    """vLLM in this very process, driven one step at a time."""

    def __init__(self, folder: Path, chat: Chat, seed: int, args: Args, device: torch.device) -> None:
        defaults = {"LOCAL_RANK": "0", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_HOST_IP": "127.0.0.1"}
        # Every engine rank is rank 0 to vLLM, so they would all read and write one cache of compiled code.
        defaults["VLLM_CACHE_ROOT"] = str(storage.cache_folder() / f"vllm-{os.environ.get('RANK', 0)}")
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", RANK=str(dist.get_rank()))
        if device.type == "cpu":
            defaults |= {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        os.environ.update(defaults | dict(os.environ))
        vllm = importlib.import_module("vllm")
        options = {
            "load_format": "dummy",
            "dtype": compute_dtype(args, device),
            "max_model_len": chat.max_length,
            "max_num_seqs": args.max_active,
            "max_num_batched_tokens": args.max_batched_tokens,
            "kv_cache_memory_bytes": cache_bytes(args, device),
            "gpu_memory_utilization": 0.05,  # Only a start-up check of the free memory: the cache has its own size.
            "logprobs_mode": "raw_logprobs" if args.temperature == 1 else "processed_logprobs",
            "distributed_executor_backend": "external_launcher",
            "enable_sleep_mode": device.type == "cuda" and args.engine_ranks == 0,
            "enforce_eager": device.type == "cpu",
            "generation_config": "vllm",  # Not the model's own sampling defaults.
            "seed": seed,
        }
        self.llm, self.requests = vllm.LLM(str(folder), **options | args.vllm_options), dict[str, Request]()
        self.core, self.names, self.tokens_fed = self.llm.llm_engine, dict[Request, str](), 0
        self.sampling = functools.partial(
            vllm.SamplingParams,
            top_p=args.top_p,
            top_k=args.top_k,
            logprobs=0,
            stop_token_ids=list(chat.stops),
            ignore_eos=True,
            detokenize=False,
            output_kind=vllm.sampling_params.RequestOutputKind.DELTA,
        )
        self.unread: set[Request] = set()  # Those whose prompts are yet to be counted.

    def add(self, request: Request) -> None:
        name = uuid.uuid4().hex
        self.requests[name], self.names[request] = request, name
        sampling = self.sampling(max_tokens=request.budget, temperature=request.temperature)
        self.core.add_request(name, {"prompt_token_ids": list(request.tokens)}, sampling)
        self.unread.add(request)

    def remove(self, request: Request) -> None:
        self.core.abort_request([name := self.names.pop(request)])
        self.unread.discard(self.requests.pop(name))

    def step(self) -> Progress:
        progress = []
        for output in self.core.step():
            request, new = self.requests[output.request_id], output.outputs[0]
            if new.finish_reason not in (None, "stop", "length"):
                raise RuntimeError(f"vLLM ended a reply with {new.finish_reason!r}")
            logprobs = [choices[token].logprob for token, choices in zip(new.token_ids, new.logprobs, strict=True)]
            prompt = len(request.tokens) - 1 - (output.num_cached_tokens or 0) if request in self.unread else 0
            self.tokens_fed += prompt + len(logprobs)
            self.unread.discard(request)
            progress.append((request, list(new.token_ids), logprobs))
        return progress

    def load(self, weights: Weights) -> None:
        if was_asleep := self.core.is_sleeping():
            self.llm.wake_up(tags=["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if was_asleep:
            self.llm.wake_up()
        self.llm.reset_prefix_cache(reset_running_requests=True)  # Or old keys would serve new weights.

    def sleep(self) -> None:
        self.llm.sleep(level=2)

    def close(self) -> None:
        self.core.engine_core.shutdown()  # It takes the process group with it.


def filtered(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:  # [N, V] -> [N, V]
    """The distribution that a token is drawn from."""
    if top_k:
        top, ids = logits.topk(min(top_k, logits.size(-1)))
        logits = torch.full_like(logits, -math.inf).scatter(-1, ids, top)
    probabilities = (logits / temperature).softmax(-1)
    if top_p < 1:  # Keep tokens up to and including the one that takes the total past top_p.
        ordered, order = probabilities.sort(descending=True)
        probabilities = probabilities.scatter(-1, order, ordered * (ordered.cumsum(-1) - ordered <= top_p))
    return probabilities / probabilities.sum(-1, keepdim=True)


class TransformersEngine:
    """Continuous batching in a few lines: new prompts and every running reply's last token share one forward."""

    def __init__(self, folder: Path, chat: Chat, seed: int, args: Args, device: torch.device) -> None:
        self.config, self.args, self.device, self.tokens_fed = load_config(folder), args, device, 0
        self.generator, self.dtype = torch.Generator(device).manual_seed(seed), compute_dtype(args, device)
        self.waiting, self.active = list[Request](), dict[Request, Segment]()  # What each fed last.
        heads = self.config.num_attention_heads
        size = getattr(self.config, "head_dim", None) or self.config.hidden_size // heads
        self.shape = self.config.num_hidden_layers, 2, 1, self.config.num_key_value_heads, size
        self.room = cache_bytes(args, device) // (math.prod(self.shape) * self.dtype.itemsize)  # In tokens.
        if self.room < chat.max_length:
            raise UserError(f"--engine-memory-gib holds {self.room:,} tokens, and --max-length is {chat.max_length:,}")

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if self.active.pop(request, None) is None:
            self.waiting.remove(request)

    @torch.no_grad()
    def step(self) -> Progress:
        held = sum(len(request.tokens) + request.budget for request in self.active)
        while self.waiting and len(self.active) < self.args.max_active:
            length = len(self.waiting[0].tokens) + self.waiting[0].budget
            if (held := held + length) > self.room:
                break
            empty = torch.empty(*self.shape[:-1], length, self.shape[-1], dtype=self.dtype, device=self.device)
            self.active[self.waiting.pop(0)] = Segment(0, 0, empty)
        fed, left = list[Request](), self.args.max_batched_tokens
        for request, (_, start, cache) in self.active.items():
            if (end := min(len(request.tokens), start + left)) > start:  # A long prompt takes several steps.
                self.active[request], left = Segment(start, end, cache), left - (end - start)
                fed.append(request)
        segments = [self.active[request] for request in fed]
        tokens = [token for r, (start, end, _) in zip(fed, segments, strict=True) for token in r.tokens[start:end]]
        # Not cuDNN's kernel, which plans anew for every shape.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            hidden = hidden_states(self.lm, torch.tensor(tokens, device=self.device), segments)
        self.tokens_fed += len(tokens)
        last = np.cumsum([end - start for start, end, _ in segments]) - 1
        drawn = self.draw(logits_of(self.lm, hidden[last]), [request.temperature for request in fed])
        return [(r, [t], [p]) for r, t, p in zip(fed, *drawn, strict=True) if self.active[r].end == len(r.tokens)]

    def draw(self, logits: Tensor, temperatures: list[float]) -> tuple[list[int], list[float]]:  # [replies, V]
        logprobs = (logits / logits.new_tensor(temperatures).clamp(min=1e-6)[:, None]).log_softmax(-1)
        probabilities = filtered(logprobs, 1, self.args.top_k, self.args.top_p)
        tokens = torch.multinomial(probabilities, 1, generator=self.generator)
        return tokens[:, 0].tolist(), logprobs.gather(-1, tokens)[:, 0].tolist()

    def load(self, weights: Weights) -> None:
        from accelerate import init_empty_weights
        from transformers import AutoModelForCausalLM

        with init_empty_weights(include_buffers=False):
            self.lm = with_our_attention(AutoModelForCausalLM.from_config(self.config)).eval()
        self.lm.load_state_dict(dict(weights), assign=True)
        self.lm.to(self.device)

    def sleep(self) -> None:
        self.lm = None

    def close(self) -> None:
        pass


# ---- Asynchrony: rank 0 hands out episodes, and each engine rank plays its share ----
#
#   trainers                  rank 0                          each engine rank
#   Rollouts.publish  ----->  Dispatcher  -- Orders ------->  Worker: `play` in sandboxes, and an engine
#   Rollouts.collect  <-----  (queues)    <- Report --------
#                     ------- weights, over Roles.wire ---->


class Report(NamedTuple):
    finished: list[Episode]
    version: int  # Of the worker's weights: the number of updates behind them.
    tokens_fed: int  # This and the next are totals.
    seconds_waited: float


class Orders(NamedTuple):
    start: list[Episode]
    pause: Literal["load", "train", "stop"] | None = None
    version: int = -1  # With "load": the weights that are about to be broadcast, ...
    shapes: Shapes = ()  # ... in this order.


class Worker:
    """An engine and its episodes. The engine has the main thread; the episodes, mostly waiting, share another."""

    def __init__(self, folder: Path, chat: Chat, tasks: dict[str, list[Task]], seed: int, args: Args) -> None:
        self.chat, self.tasks, self.args, self.device = chat, tasks, args, init_distributed(args.collective_timeout)
        self.engine = (VllmEngine if uses_vllm(args) else TransformersEngine)(folder, chat, seed, args, self.device)
        self.idle, self.paused, self.paused_at = 0.0, 0.0, math.inf  # Seconds with no episode, and between runs.
        self.version, self.clock_lock = -1, threading.Lock()
        self.arrivals, self.requests = queue.SimpleQueue[Request](), dict[Request, None]()  # The latter in order.
        self.episodes, self.loop = list[Future[Episode]](), asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        if args.engine_ranks == 0:
            self.engine.sleep()
        if args.sandbox.startswith("harbor:"):  # Other sandboxes end with this process. These must be told to.
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    async def take_turns(self, box: Sandbox, episode: Episode) -> None:
        speak = speaker(episode, self.chat, self.arrivals.put, self.args)
        await act(speak, box, self.chat.template, episode, self.args, self.clock)

    def clock(self) -> float:
        """The agents' time. It stands still while this rank trains, or a long update would make them all late."""
        with self.clock_lock:
            return time.monotonic() if self.args.engine_ranks else min(time.monotonic(), self.paused_at) - self.paused

    def run(self, exchange: Callable[[Report], Orders]) -> Orders:
        """Play until told to pause. The sandboxes run on, and unfinished replies keep their tokens."""
        with self.clock_lock:
            self.paused, self.paused_at = self.paused + max(0, time.monotonic() - self.paused_at), math.inf
        for request in self.requests:
            self.engine.add(request)
        while True:
            finished = [future for future in self.episodes if future.done()]
            self.episodes = [future for future in self.episodes if future not in finished]
            results = [future.result() for future in finished]  # An episode's bug is raised here.
            orders = exchange(Report(results, self.version, self.engine.tokens_fed, self.idle + self.paused))
            if orders.pause:
                break
            for blank in orders.start:
                episode = play(self.take_turns, self.tasks[blank.split][blank.task], blank, self.args)
                self.episodes.append(asyncio.run_coroutine_threadsafe(episode, self.loop))
            began = time.monotonic()
            while time.monotonic() - began < 0.05:
                self.step()
            self.idle += 0 if self.episodes else time.monotonic() - began
        for request in self.requests:
            self.engine.remove(request)
        self.paused_at = time.monotonic()
        return orders

    def step(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.requests[request := self.arrivals.get(block=not self.requests, timeout=0.05)] = None
                self.engine.add(request)
        for request, tokens, logprobs in self.engine.step() if self.requests else []:
            request.tokens += tokens
            request.logprobs += logprobs
            request.versions += [self.version] * len(tokens)
            request.budget -= len(tokens)
        for request in list(self.requests):
            is_whole = request.budget == 0 or (request.logprobs and request.tokens[-1] in self.chat.stops)
            if is_whole or request.done.cancelled():  # The latter if its episode ran out of time.
                self.engine.remove(request)
                del self.requests[request]
                if request.done.set_running_or_notify_cancel():
                    request.done.set_result(None)

    def load(self, weights: Weights, version: int) -> None:
        torch.cuda.empty_cache()
        self.engine.load(weights)
        self.version = version

    def stop_episodes(self) -> None:
        async def wind_down() -> None:
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        for episode in self.episodes:
            episode.cancel()  # It stops its sandbox on the way out.
        asyncio.run_coroutine_threadsafe(wind_down(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)


class Dispatcher:
    """All of the run's queues, on rank 0. Each worker's reports arrive on a thread of their own."""

    def __init__(self, workers: int, shapes: Shapes, args: Args) -> None:
        self.shapes, self.args, self.changed = shapes, args, threading.Condition()
        self.group_sizes = {"train": args.group_size, "eval": args.eval_samples or args.group_size}
        self.tasks = deque[int]()  # Of this epoch, not yet admitted.
        self.waiting = deque[Episode]()  # Admitted, and waiting for a sandbox.
        self.running: dict[str, dict[int, Group]] = {"train": {}, "eval": {}}  # By task: its finished episodes.
        self.finished = {"train": deque[Group](), "eval": deque[Group]()}  # In order of completion.
        self.inboxes, self.live = [list[Episode]() for _ in range(workers)], [0] * workers
        self.reports, self.heard = [Report([], -1, 0, 0.0)] * workers, [time.monotonic()] * workers
        self.version, self.loading = -1, set[int]()  # The newest weights, and the workers that are waiting for them.
        self.wanted_split, self.wanted_count = "train", 0
        self.accepted, self.most_live, self.is_over, self.fault = 0, 0, False, ""
        self.was_masked = deque[bool](maxlen=max(64, 8 * max(self.group_sizes.values())))  # Of the latest episodes.

    def exchange(self, worker: int, report: Report) -> Orders:
        with self.changed:
            self.changed.notify_all()
            self.reports[worker], self.heard[worker] = report, time.monotonic()
            self.live[worker] -= len(report.finished)
            for episode in report.finished:
                self.accept(episode)
            if self.is_over:
                return Orders([], "stop")
            if report.version < self.version:  # Before any new work, so that at S = 0 nothing is stale.
                self.loading.add(worker)
                return Orders([], "load", self.version, self.shapes)
            if self.args.engine_ranks == 0 and self.has_enough():
                return Orders([], "train")
            self.hand_out()
            start, self.inboxes[worker] = self.inboxes[worker], []
            return Orders(start)

    def accept(self, episode: Episode) -> None:
        running = self.running[episode.split]
        running[episode.task].append(episode)
        if len(running[episode.task]) == self.group_sizes[episode.split]:
            self.finished[episode.split].append(running.pop(episode.task))
            self.accepted += episode.split == "train"
        self.was_masked.append(episode.reward is None)
        if episode.reward is None and sum(self.was_masked) > self.args.max_masked_share * (self.was_masked.maxlen or 0):
            self.fault = (
                f"{sum(self.was_masked)} of the last {len(self.was_masked)} episodes were masked (--max-masked-share), "
                f"the latest for {episode.error}: {episode.note!r}. Check the sandbox and the tasks with --oracle"
            )

    def hand_out(self) -> None:
        room = capacity(self.version + 1, self.accepted, len(self.running["train"]), self.args)
        for _ in range(min(room, len(self.tasks))):
            self.waiting.extend(self.new_group(self.tasks.popleft(), "train"))
        while self.waiting and sum(self.live) < self.args.max_episodes:
            least_busy = self.live.index(min(self.live))
            self.inboxes[least_busy].append(self.waiting.popleft())
            self.live[least_busy] += 1
        self.most_live = max(self.most_live, sum(self.live))

    def new_group(self, task: int, split: str) -> Group:
        self.running[split][task] = []
        return [Episode(task, split) for _ in range(self.group_sizes[split])]

    def announce(self, version: int, tasks: list[int]) -> None:
        """New weights are ready, and `tasks` may be admitted. Returns once the engine ranks are waiting for them."""
        with self.changed:
            self.version, self.loading = version, set()
            self.accepted = max(self.accepted, version * self.args.batch_size)  # After a resume.
            self.tasks.extend(tasks)
        self.wait_for(lambda: len(self.loading) == self.args.engine_ranks)

    def want(self, split: str, count: int) -> None:
        with self.changed:
            self.wanted_split, self.wanted_count, self.heard = split, count, [time.monotonic()] * len(self.heard)
            if split == "eval":  # It goes to the front of the queue.
                for task in reversed(range(count)):
                    self.waiting.extendleft(self.new_group(task, split))

    def has_enough(self) -> bool:
        """Also once the job is asked to stop, unless an evaluation is under way."""
        is_called_off = self.wanted_split == "train" and stopping.noted() != 0
        return is_called_off or len(self.finished[self.wanted_split]) >= self.wanted_count

    def take(self) -> list[Group]:
        self.wait_for(self.has_enough)
        with self.changed:
            finished = self.finished[self.wanted_split]
            return [finished.popleft() for _ in range(min(len(finished), self.wanted_count))]

    def wait_for(self, condition: Callable[[], bool]) -> None:
        with self.changed:
            while self.fault or not condition():
                self.check()
                self.changed.wait(1)

    def check(self) -> None:
        if self.fault:
            raise UserError(self.fault)
        if time.monotonic() - min(self.heard) > self.args.engine_timeout:
            raise UserError(f"engine {np.argmin(self.heard)} has said nothing for {self.args.engine_timeout:g} s")

    def serve(self, worker: int, link: ranks.Link) -> None:
        try:
            while True:
                link.send(orders := self.exchange(worker, link.receive()))
                if orders.pause == "stop":
                    return
        except UserError as error:
            self.fault = str(error)
            print(f"error: {error}", file=sys.stderr, flush=True)  # At once, since torchrun is about to end us.


class Roles:
    """Splits the launch. vLLM claims the default process group, so each engine gets one, and the trainers another."""

    def __init__(self, args: Args) -> None:
        self.rank, world = dist.get_rank(), dist.get_world_size()
        if (trainers := world - args.engine_ranks) < 1:
            raise UserError(f"--engine-ranks {args.engine_ranks} leaves none of the {world} ranks to train")
        self.is_trainer, self.workers = self.rank < trainers, range(trainers if args.engine_ranks else 0, world)
        store = dist.PrefixStore(ranks.once(lambda: uuid.uuid4().hex), dist.distributed_c10d._get_default_store())
        others = {0: "the trainer on rank 0"} | {rank: f"the engine on rank {rank}" for rank in self.workers if rank}
        peers = [rank for rank in others if rank] if self.rank == 0 else [0] if self.rank in others else []
        self.links = {peer: ranks.Link(store, self.rank, peer, others[peer]) for peer in peers}
        if not args.engine_ranks:
            return
        device, timeout = init_distributed(args.collective_timeout), timedelta(seconds=args.collective_timeout)
        backend = dist.get_backend()
        dist.destroy_process_group()  # The launch's own, which all ranks shared while they read the tasks.
        name, rank, size = ("trainers", self.rank, trainers) if self.is_trainer else (f"engine{self.rank}", 0, 1)
        dist.init_process_group(
            backend, store=dist.PrefixStore(name, store), rank=rank, world_size=size, timeout=timeout
        )
        if self.rank == 0 or not self.is_trainer:  # Weights go from rank 0 to all engines in one broadcast.
            kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
            place, patience = max(0, self.rank - trainers + 1), timedelta(seconds=args.engine_timeout)
            self.wire = kind(dist.PrefixStore("weights", store), place, 1 + args.engine_ranks, patience)

    def broadcast(self, tensor: Tensor) -> Tensor:
        self.wire.broadcast(tensor, 0).wait()
        return tensor


def serve_as_engine(worker: Worker, roles: Roles) -> None:
    """All that an engine rank does."""
    dtype, device = compute_dtype(worker.args, worker.device), worker.device
    stopping.defer()  # The trainers need it until the end of the step, and then tell it to stop.
    while (orders := worker.run(roles.links[0].ask)).pause == "load":
        empty = ((name, torch.empty(shape, dtype=dtype, device=device)) for name, shape in orders.shapes)
        worker.load(((name, roles.broadcast(tensor)) for name, tensor in empty), orders.version)


class Rollouts:
    """The trainers' view of the engines: weights go out and groups come in. Every method is collective."""

    def __init__(self, lm: Any, worker: Worker | None, roles: Roles, args: Args, device: torch.device) -> None:
        self.lm, self.worker, self.roles, self.dtype = lm, worker, roles, compute_dtype(args, device)
        shapes = tuple((name, weight.shape) for name, weight in lm.state_dict().items())
        self.dispatcher, self.version = Dispatcher(len(roles.workers), shapes, args), -1
        self.totals = np.zeros(2)  # Tokens fed and seconds waited by the workers, when they were last asked for.
        served = [(roles.workers.index(rank), link) for rank, link in roles.links.items() if roles.rank == 0]
        self.threads = [threading.Thread(target=self.dispatcher.serve, args=pair, daemon=True) for pair in served]
        for thread in self.threads:
            thread.start()

    def weights(self) -> Weights:
        """One gathered tensor at a time. state_dict, since it lists a tied head too."""
        return ((name, pretrained.whole(weight, self.dtype)) for name, weight in self.lm.state_dict().items())

    def publish(self, version: int, tasks: list[int]) -> None:
        self.version = version
        ranks.once(lambda: self.dispatcher.announce(version, tasks))
        for _, weight in self.weights() if self.worker is None else []:
            if self.roles.rank == 0:
                self.roles.broadcast(weight.contiguous())

    def collect(self, split: str, count: int) -> list[Group]:
        """The next groups to finish, on rank 0. The other ranks wait with no time limit, and get none."""
        groups: list[Group] = []
        ranks.once(lambda: self.dispatcher.want(split, count))
        if self.worker is not None:  # It is this rank's turn to sample.
            self.worker.load(self.weights(), self.version)
            self.worker.run(self.roles.links[0].ask if self.roles.rank else self.exchange_locally)
            self.worker.engine.sleep()
            ranks.on_every_rank(torch.cuda.empty_cache)
        ranks.once(lambda: groups.extend(self.dispatcher.take()))
        return groups

    def exchange_locally(self, report: Report) -> Orders:
        self.dispatcher.check()
        return self.dispatcher.exchange(0, report)

    def costs(self) -> tuple[int, dict[str, float]]:
        """Since the last call, on rank 0: the tokens that the engines were fed, and their perf/* metrics."""
        reports, before = self.dispatcher.reports, self.totals
        self.totals = np.sum([(report.tokens_fed, report.seconds_waited) for report in reports], axis=0)
        (tokens, waited), most_live, self.dispatcher.most_live = self.totals - before, self.dispatcher.most_live, 0
        return int(tokens), {"perf/engine_wait_seconds": waited / len(reports), "perf/live_episodes": most_live}

    def close(self) -> None:
        self.dispatcher.is_over = True
        ranks.once(lambda: None)  # So that the report below finds it set.
        if self.worker is not None and self.roles.rank != 0:
            self.worker.run(self.roles.links[0].ask)
        for thread in self.threads:
            thread.join(self.dispatcher.args.engine_timeout)


# ---- Training and evaluation ----

FILLER = Episode(-1, tokens=np.zeros(1, np.int32))  # One token, nothing trained.


def deal(groups: list[Group], step: int, args: Args) -> list[list[tuple[Episode, float]]]:
    """Set the advantages, and share the episodes that have one among the ranks, each with its tokens' weight."""
    for group in groups:
        advantages = leave_one_out([episode.reward for episode in group], args.min_group_size)
        if args.shuffle_rewards:
            advantages = np.random.default_rng([args.seed, step, group[0].task]).permutation(advantages).tolist()
        for episode, advantage in zip(group, advantages, strict=True):
            episode.advantage = advantage
    episodes = list(itertools.chain(*groups))
    weights = loss_weights([len(episode.sampled) for episode in episodes], args.loss_reduction)
    useful = [
        (dataclasses.replace(episode, messages=[]), weight)
        for episode, weight in zip(episodes, weights, strict=True)
        if episode.advantage and len(episode.sampled)  # The others count in the weights, and need no pass.
    ]
    useful.sort(key=lambda pair: -len(pair[0].tokens))  # So that the ranks finish together.
    shares = [useful[rank :: dist.get_world_size()] for rank in range(dist.get_world_size())]
    return [share + [(FILLER, 0.0)] * (max(1, len(shares[0])) - len(share)) for share in shares]  # Or FSDP hangs.


def learn(
    policy: Any, optimizer: torch.optim.Optimizer, share: list[tuple[Episode, float]], args: Args, device: torch.device
) -> tuple[dict[str, float], int]:
    """One update. Returns its metrics, and the token positions computed by all ranks."""
    totals, largest_gap = torch.zeros(5, dtype=torch.float64, device=device), torch.zeros((), device=device)
    for first in range(0, len(share), args.micro_batch_size):
        part = share[first : first + args.micro_batch_size]
        policy.set_requires_all_reduce(first + len(part) == len(share))  # HSDP's replicas talk only once a step.
        logprobs = policy([episode for episode, _ in part], args.temperature, device)
        columns = [np.stack(np.broadcast_arrays(e.logprobs, e.advantage, weight)) for e, weight in part]
        sampler, advantages, weights = torch.from_numpy(np.concatenate(columns, axis=1)).to(device, torch.float32)
        losses, clipped = token_losses(logprobs, logprobs.detach(), sampler, advantages, args)
        (loss := losses @ weights).mul(dist.get_world_size()).backward()  # FSDP averages, and the shares must add.
        gaps, computed = (logprobs.detach() - sampler).abs(), sum(len(episode.tokens) for episode, _ in part)
        totals += torch.stack([loss.detach(), clipped.sum(), gaps.sum(), *map(loss.new_tensor, (len(gaps), computed))])
        largest_gap = torch.cat([gaps, largest_gap[None]]).max()
    dist.all_reduce(totals)
    dist.all_reduce(largest_gap, dist.ReduceOp.MAX)
    mean_loss, clipped_tokens, gap, tokens, computed = totals.tolist()
    metrics = {"loss": mean_loss, "lr": optimizer.param_groups[0]["lr"], "tokens": int(tokens)}
    if tokens:
        metrics["clipped"] = clipped_tokens / tokens
        metrics |= {"logprob_gap": gap / tokens, "logprob_gap_max": largest_gap.item()}
    return metrics | update(optimizer, args.max_grad_norm, policy.parameters()), int(computed)


def train_step(
    policy: Any, optimizer: torch.optim.Optimizer, groups: list[Group], step: int, args: Args, device: torch.device
) -> tuple[dict[str, float], int]:
    """Learn from B groups. They, and most of the metrics, are only on rank 0. Also returns the tokens computed."""
    share, shares = list[Any]([None]), deal(groups, step, args) if groups else None
    dist.scatter_object_list(share, shares, group=ranks.patient_group())
    learnt, computed = learn(policy, optimizer, share[0], args, device)
    # A group is as old as its first sampled token, however long it queued before that.
    ages = [step - 1 - min((e.versions[0][0] for e in group if e.versions), default=step - 1) for group in groups]
    spanning = sum(first != last for group in groups for episode in group for first, last in episode.versions)
    metrics = summary(groups) | learnt | {"spanning_replies": spanning}
    metrics |= {"staleness": sum(ages) / args.batch_size, "staleness_max": max(ages, default=0)}
    return {f"train/{name}": value for name, value in metrics.items()}, computed


def summary(groups: list[Group]) -> dict[str, float]:
    """Masked episodes are left out of the rewards, so that an outage does not look like a worse policy."""
    episodes = list(itertools.chain(*groups))
    rewards = [valid for group in groups if (valid := [e.reward for e in group if e.reward is not None])]
    turns = sum(len(episode.versions) for episode in episodes)
    columns: dict[str, list[Any]] = {
        "reward": list(itertools.chain(*rewards)),
        "success": [reward >= 1 for reward in itertools.chain(*rewards)],
        "pass_at_group": [max(group) >= 1 for group in rewards],
        "flat_groups": [min(group) == max(group) for group in rewards],
        "masked": [episode.reward is None for episode in episodes],
        "retries": [episode.retries for episode in episodes],
        "turns": [len(episode.versions) for episode in episodes if turns],
        "length": [len(episode.tokens) for episode in episodes if turns],
        "parse_errors": [sum(episode.parse_errors for episode in episodes) / turns] if turns else [],
    }
    errors = Counter(f"errors/{episode.error}" for episode in episodes if episode.error)
    return {name: sum(values) / len(values) for name, values in columns.items() if values} | errors


def readable(groups: list[Group], tasks: list[Task], split: str, in_full: int) -> list[dict[str, Any]]:
    """A record of each episode, with the messages of the first few groups. Warns of the masked ones, by task."""
    records = [
        {"split": split, "task": tasks[e.task].name, "path": tasks[e.task].path, "reward": e.reward, "error": e.error}
        | {"note": e.note, "advantage": e.advantage, "versions": e.versions}
        | {"messages": e.messages if index < in_full else []}
        for index, group in enumerate(groups)
        for e in group
    ]
    if masked := Counter(f"{r['path']} ({r['error']})" for r in records if r["reward"] is None):
        warn("masked: " + ", ".join(f"{count} of {what}" for what, count in masked.most_common(10)))
    return records


@functools.lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)  # The generator that numpy promises not to change.


def tasks_to_admit(done: int, total: int, trained: Tensor, args: Args) -> list[int]:
    """What is left of the epoch after `done` steps, and no more than the run will train on. None is ever dropped."""
    epoch = done // (steps_per_epoch := len(trained) // args.batch_size)
    order = shuffled(len(trained), args.seed, epoch)[: steps_per_epoch * args.batch_size]
    return order[~trained.numpy()[order]][: (total - done) * args.batch_size].tolist()


def train(
    store: RunStore,
    worker: Worker | None,
    roles: Roles,
    chat: Chat,
    tasks: dict[str, list[Task]],
    total: int,
    args: Args,
    device: torch.device,
) -> None:
    """All that a trainer rank does."""
    hub, dtype = list[storage.HubUploads](), compute_dtype(args, device)
    if args.hub_repo and not args.eval_only:
        ranks.once(lambda: hub.append(storage.HubUploads(str(args.hub_repo), args.hub_branch, args.hub_private)))
    folder = storage.fetch_model(str(args.model))
    policy = load_sharded(folder, Policy, args, device)
    for layer in policy.lm.model.layers:
        layer.set_reshard_after_forward(args.reshard_after_forward)
    policy.lm.generation_config.eos_token_id = sorted(chat.stops)  # For the export.
    optimizer = make_optimizer(policy, args)

    state = nn.ModuleDict({"policy": policy})  # With the epoch's finished tasks, so that both are saved or neither.
    state.trained = trained = nn.Parameter(torch.zeros(len(tasks["train"]), dtype=torch.bool), requires_grad=False)
    listing = json.dumps([(task.path, task.instruction) for task in tasks["train"]])
    identity = {"model": pretrained.fingerprint(folder), "data": hashlib.sha256(listing.encode()).hexdigest()[:16]}
    identity |= {name: getattr(args, name) for name in ("batch_size", "seed")}
    for split in tasks:
        store.inputs[f"the {split} tasks' files"] = ranks.once(functools.partial(fingerprint, tasks[split]))
    store.inputs["the templates"] = hashlib.sha256((chat.template + chat.first + chat.later).encode()).hexdigest()[:16]
    resumed = store.resume(state, optimizer, identity, total) if args.resume else None
    logger = Logger(args, total, resumed)
    steps_per_epoch = max(1, len(trained) // args.batch_size)
    evaluations = due_steps(args.eval_every, args.eval_at_start, steps_per_epoch, total) if tasks["eval"] else set()
    saves = set() if args.eval_only else due_steps(args.save_every, args.save_at_start, steps_per_epoch, total)

    def export(step: int, name: str) -> None:
        store.export(policy.lm, chat.tokenizer, dtype, name)
        for uploads in hub if name != "model" or not args.export_every_save else []:
            uploads.submit(store.folder / name, f"checkpoints/step_{step}")

    rollouts, done = Rollouts(policy.lm, worker, roles, args, device), resumed or 0
    rollouts.publish(done, tasks_to_admit(done, total, trained, args) if done < total else [])
    for step in range(0 if resumed is None else resumed + 1, total + 1):
        metrics, samples = dict[str, float](), []
        if step > 0:  # Step 0 trains nothing: it is the model as it came.
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step - 1, total, args.lr, args.warmup_ratio, args.lr_schedule)
            began, groups = time.perf_counter(), rollouts.collect("train", args.batch_size)
            if store.is_asked_to_stop():  # A signal cuts the wait short, since it can last half an hour.
                rollouts.close()
                store.stop(step - 1, state, optimizer, identity)
            waited = time.perf_counter() - began
            metrics, computed = train_step(policy, optimizer, groups, step, args, device)
            sampled, costs = rollouts.costs()
            metrics |= costs | performance(began, computed + sampled, device) | {"perf/trainer_wait_seconds": waited}
            trained[ranks.once(functools.partial(list, [group[0].task for group in groups]))] = True
            if ends_epoch := step % steps_per_epoch == 0:  # Nothing is under way: only whole batches were admitted.
                trained.zero_()
            began = time.perf_counter()
            rollouts.publish(step, tasks_to_admit(step, total, trained, args) if ends_epoch else [])
            metrics |= {"perf/publish_seconds": time.perf_counter() - began, "train/epoch": step / steps_per_epoch}
            samples = readable(groups, tasks["train"], "train", args.logged_tasks)
        if step in evaluations:
            groups = rollouts.collect("eval", len(tasks["eval"]))
            metrics |= {f"eval/{name}": value for name, value in summary(groups).items()}
            samples += readable(groups, tasks["eval"], "eval", len(groups))
        if metrics:
            logger.samples(step, samples)
            logger.log(step, metrics)
        if step in saves and args.export_every_save:
            export(step, f"exports/step-{step}")
        if step in saves and args.save_optimizer:
            store.save(step, state, optimizer, identity)

    rollouts.close()
    if args.export and not args.eval_only:
        export(total, "model")
    logger.close()
    store.close()
    ranks.once(lambda: hub[0].finish() if hub else None)


def run_oracle(tasks: list[Task], args: Args) -> None:
    """Each rank checks its share of the tasks."""
    store, slots = RunStore(args), asyncio.Semaphore(math.ceil(args.max_episodes / dist.get_world_size()))
    logger = Logger(args, 0)

    async def check(index: int) -> Group:
        if not (tasks[index].folder / "solution/solve.sh").is_file():
            return [Episode(index, error="SolutionNotFoundError", note="the task has no solution/solve.sh")]
        async with slots:
            return [await play(run_solution, tasks[index], Episode(index), args)]

    async def check_mine() -> list[Group]:
        share = range(dist.get_rank(), len(tasks), dist.get_world_size())
        try:
            async with asyncio.TaskGroup() as running:  # After an error or Ctrl-C, it waits for the sandboxes to stop.
                mine = [running.create_task(check(index)) for index in share]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return [checked.result() for checked in mine]

    groups = sorted(itertools.chain(*ranks.on_every_rank(lambda: asyncio.run(check_mine()))), key=lambda g: g[0].task)
    logger.samples(0, readable(groups, tasks, "oracle", len(groups)))
    logger.log(0, {f"eval/{name}": value for name, value in summary(groups).items()})
    unsolved = [episode for (episode,) in groups if (episode.reward or 0) < 1]
    for episode in unsolved:
        warn(f"{tasks[episode.task].path}: {episode.error or f'reward {episode.reward}'}: {episode.note!r}")
    say(f"{len(tasks) - len(unsolved)} of {len(tasks)} reference solutions pass")
    logger.close()
    store.close()


def main(args: Args) -> None:
    device = init_distributed(args.collective_timeout)

    # Whatever is wrong with the tasks or the sandbox is found, by all ranks together, before any weights are fetched.
    tasks = {"eval": load_tasks(args, held_out=True) if args.eval_data and not args.oracle else []}
    tasks["train"] = [] if args.eval_only else load_tasks(args, held_out=False)
    example = (tasks["train"] or tasks["eval"])[0]
    if args.sandbox == "local":
        warn("the local sandbox ignores FROM and has no network: tasks get this machine's programs, and RAM as disk")
    if args.oracle:
        ranks.on_every_rank(sandbox.create(example, args.sandbox).check_host)
        return None if args.dry_run else run_oracle(tasks["train"], args)
    folder = storage.fetch_model(str(args.model), weights=False)
    chat, (steps_per_epoch, left_out) = Chat(folder, args), divmod(len(tasks["train"]), args.batch_size)
    if steps_per_epoch == 0 and not args.eval_only:
        raise UserError(f"{args.data} has {left_out} tasks, fewer than --batch-size {args.batch_size}")
    total = 0 if args.eval_only else args.max_steps or args.epochs * steps_per_epoch
    for task in itertools.chain(*tasks.values()):
        if (length := len(chat.opening(task))) >= chat.max_length:
            raise UserError(f"{task.path}: its first prompt has {length:,} tokens; --max-length is {chat.max_length}")
    prompt = chat.opening(example)
    say(f"--- the first prompt, of {len(prompt)} tokens before the screen ---\n{chat.tokenizer.decode(prompt)}⟦…⟧")
    engine = "vLLM" if uses_vllm(args) else "transformers"
    say(f"{total} steps, {steps_per_epoch} to an epoch, which leaves out {left_out} tasks; sampling with {engine}")
    if args.dry_run:
        return None
    plays = args.engine_ranks == 0 or dist.get_rank() >= dist.get_world_size() - args.engine_ranks
    ranks.on_every_rank(lambda: sandbox.create(example, args.sandbox).check_host() if plays else None)

    roles = Roles(args)
    with contextlib.ExitStack() as cleanup:
        store = RunStore(args) if roles.is_trainer else None
        worker = Worker(folder, chat, tasks, args.seed + roles.rank, args) if plays else None
        if worker is not None:
            cleanup.callback(worker.stop_episodes)
        if store is not None:
            train(store, worker, roles, chat, tasks, total, args, device)
        elif worker is not None:
            serve_as_engine(worker, roles)
    return worker.engine.close() if worker is not None else None


if __name__ == "__main__":
    launch(main, Args)
