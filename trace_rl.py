"""TraceRL (arXiv:2509.06949): reinforcement learning for block-diffusion language models such as SDAR and TraDo.

Such a model writes one block of tokens at a time. A block starts as masks, and each denoising step reveals the tokens
that the model is surest of. TraceRL records the step at which each token was revealed, and scores the token in that
very state. With A a response's reward, standardised among its task's responses, and rho = p / p_old:

    loss = sum over tokens of  -min(rho A, clip(rho, 1 - eps, 1 + eps) A)  +  beta * KL(p, p_old)

A whole trace is scored in one forward: the clean text once, as a trunk, and then each block as it stood at each step,
as a branch that sees itself and the clean blocks before it.

    prompt a b, response    a b   c d   e f                c and d were revealed together, then f, then e
    computed here           a b   c d   _ _   _ _   _ f    two clean blocks, then the states of c and d, of f, of e

The sampler is written here in torch, because vLLM can neither decode these models nor report a trace. Unlike the
authors' code, we train on the block grid that was sampled on, and keep the optimizer between rollouts; see
docs/trace_rl.md.

    torchrun --nproc-per-node 8 trace_rl.py --config configs/trace_rl_code.yaml

Shapes: B block size, A active sequences, C commits, T tokens in a forward, N scored tokens, V vocabulary.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
import os
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from common import UserError, pretrained, ranks, sandbox, storage
from common.checkpoint import RunStore
from common.config import due_steps, is_interval, launch, require
from common.data import MOST_ROW, Table, fields_of, parsed, read_rows, text_in
from common.logging import Logger, performance, say, warn

if TYPE_CHECKING:  # Slow imports wait until they are needed, so that --help is quick.
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

Strategy = Literal["dynamic", "static"]


@dataclass(frozen=True)
class Args:
    """TraceRL for block-diffusion models. A step is one rollout, with all its updates."""

    model: str
    """Hub id, folder or s3:// prefix of an SDAR, TraDo or Qwen3-shaped model."""
    config: str | None = None
    """YAML file of settings, or a preset's name, such as demo/trace_rl. Flags override it."""
    objective: Literal["rl", "sft"] = "rl"
    """sft trains on each record's `response` instead of sampling, to make a starting checkpoint."""

    data: str | None = None
    """Tasks: a JSONL, JSON or Parquet file, folder, s3:// prefix or hub data set, such as Gen-Verse/MATH_train."""
    data_split: str | None = None
    """Split of --data, where it has several. Default: train."""
    eval_data: str | None = None
    """Held-out tasks, in any form that --data takes."""
    eval_split: str | None = None
    """Split of --eval-data, where it has several. Default: the one that is not train."""
    prompt_template: str | None = None
    """Text file holding the whole prompt, with a {question} field."""
    start_with_think: bool = False
    """End the prompts of math and stdio tasks with <think>."""
    max_prompt_length: int = 784
    """Training tasks with more prompt tokens are left out."""

    block_size: int | None = None
    """B: tokens in a block. Default: the model's, or 4."""
    denoising_steps: int | None = None
    """Most steps to fill a block. Default: --block-size."""
    strategy: Strategy = "dynamic"
    """static reveals a step's quota of tokens, the surest first. dynamic also reveals all above --threshold."""
    threshold: float = 0.9
    """Confidence above which the dynamic strategy reveals a token."""
    temperature: float = 1.0
    """0 takes the likeliest token. Training always scores at 1, with no top-k or top-p."""
    top_k: int = 0
    """Sample from only this many tokens; 0 for all."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    max_new_tokens: int = 2000
    """Most tokens in a response."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens that end a response. Default: the model's EOS ids."""
    mask_token_id: int | None = None
    """Default: the model's, or its tokenizer's."""
    max_active: int = 256
    """Most sequences that a rank decodes at once."""
    engine_memory_gib: float = 40
    """Most memory for the sampler's KV cache on each rank. It is freed before training."""
    sandbox_workers: int | None = None
    """Programs that each rank runs at once. Default: its share of the cores, up to 8."""

    method: Literal["trace", "random_masking", "coupled"] | None = None
    """The states in which tokens are scored. Default: trace for rl, random_masking for sft."""
    shrink: int = 1
    """Merge this many of a block's steps into one state: cheaper, and no longer exact."""
    train_block_size: int | None = None
    """Block size for training, to adapt a model to larger blocks. Default: --block-size."""
    scored_end_tokens: int | None = 1
    """Padding tokens scored in each response; None for all. In SDAR, EOS is one, so 0 never trains it."""
    min_mask_rate: float = 0.5
    """random_masking and coupled draw each block's masking rate between this ..."""
    max_mask_rate: float = 0.5
    """... and this."""
    clip_epsilon: float = 0.2
    """eps in the clipped ratio."""
    kl_weight: float = 0.01
    """beta. The KL is to the policy that sampled this rollout; there is no reference model."""
    kl_estimator: Literal["k3", "k1"] = "k3"
    """With d the log-ratio: exp(-d) - 1 + d, or d."""
    shuffle_rewards: bool = False
    """A control that should not learn: deal each task's advantages to its responses at random."""

    batch_size: int = 64
    """Tasks per step, over all ranks, drawn afresh each time."""
    group_size: int = 16
    """Responses per task."""
    update_size: int = 64
    """Responses per update, over all ranks."""
    update_epochs: int = 1
    """Passes over each rollout."""
    max_steps: int = 80
    """Rollouts to train on."""
    lr: float = 1e-6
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
    max_grad_norm: float = 1.0
    """Clip the global gradient norm to this; inf for no clipping."""
    seed: int = 10086
    """Seeds the choice of tasks, the sampling, the masks and the order of updates."""

    micro_batch_size: int = 1
    """Responses per forward on each rank. It changes speed and memory, not the loss."""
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

    eval_every: float = 10
    """A step count, a share of the run (below 1), or 0 for none. The first and last steps are always evaluated."""
    eval_strategies: tuple[Strategy, ...] = ("dynamic", "static")
    """One evaluation for each of these, paired with the entry of --eval-top-k in the same place."""
    eval_top_k: tuple[int, ...] = (0, 1)
    """As --top-k."""
    eval_samples: int = 3
    """Responses per task."""
    eval_temperature: float | None = None
    """Default: --temperature."""
    eval_only: bool = False
    """Evaluate --model on --eval-data and stop."""
    dry_run: bool = False
    """Check the settings and the data, show an example and the step count, and load no weights."""

    output_dir: str = "runs/trace-rl"
    """Folder for metrics, checkpoints and the final model."""
    s3_output: str | None = None
    """s3:// prefix that mirrors the output folder."""
    resume: bool = False
    """Continue from the newest complete checkpoint, local or on S3, or start afresh if there is none."""
    save_every: float = 10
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
    log_every: int = 1
    """Steps between reports to the terminal and W&B. metrics.jsonl gets every step."""
    logged_tasks: int = 8
    """Tasks of each rollout whose responses go to samples.jsonl. Evaluations go there whole."""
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
        sizes = "max_prompt_length block_size denoising_steps max_new_tokens max_active sandbox_workers shrink"
        sizes += " train_block_size batch_size update_size update_epochs max_steps micro_batch_size shard_size"
        scales = "engine_memory_gib adam_epsilon max_grad_norm collective_timeout"
        require(self, f"{sizes} eval_samples log_every {scales}", lambda x: x > 0, "above 0")
        rest = "temperature eval_temperature top_k scored_end_tokens clip_epsilon kl_weight lr weight_decay seed"
        require(self, f"{rest} keep_checkpoints logged_tasks mask_token_id", lambda x: 0 <= x < math.inf, "0 or more")
        require(self, "threshold warmup_ratio min_mask_rate", lambda x: 0 <= x <= 1, "from 0 to 1")
        require(self, "top_p max_mask_rate", lambda x: 0 < x <= 1, "above 0 and at most 1")
        require(self, "max_mask_rate", lambda x: x >= self.min_mask_rate, "at least --min-mask-rate")
        require(self, "adam_beta1 adam_beta2", lambda x: 0 <= x < 1, "at least 0 and below 1")
        require(self, "group_size", lambda x: x >= 2, "at least 2, for rewards to be compared")
        pairs = len(self.eval_strategies)
        require(self, "eval_top_k", lambda x: len(x) == pairs and min(x, default=-1) >= 0, "one count per strategy")
        require(self, "eval_every save_every", is_interval, "a whole number of steps or a share below 1")
        require(self, "s3_output", storage.is_s3, "an s3:// prefix")
        require(self, "s3_timeout", lambda x: x >= 0, "0 or more")
        require(self, "output_dir", lambda x: "://" not in x, "a local folder (--s3-output mirrors it)")
        if (self.eval_data if self.eval_only else self.data) is None:
            raise UserError("--eval-only needs --eval-data" if self.eval_only else "training needs --data")


# ---- The method: revealing tokens, the states they are scored in, advantages and the loss ----


class Diffusion(NamedTuple):
    """What the flags leave to the model's own files."""

    block_size: int
    denoising_steps: int
    train_block_size: int
    mask: int
    padding: int
    stops: frozenset[int]
    eos: frozenset[int] = frozenset()  # The model's own. They end the text even where sampling goes on past them.


@dataclass
class Response:
    """Blocks lie on one grid, counted from the prompt's first token, so a response begins and ends inside a block."""

    task: int
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # Through the last block's end: what follows the stop was seen too.
    steps: list[int] = field(default_factory=list)  # The trace: the step that revealed each token, from 1; 0 if none.
    logprobs: list[float] = field(default_factory=list)  # The sampler's, for checks. Other methods need other states.
    length: int = 0  # The tokens that count: through the stop token.
    text: str = ""
    correct: bool = False
    reward: float = 0.0
    advantage: float = 0.0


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


def to_reveal(
    confidence: np.ndarray, is_open: np.ndarray, step: np.ndarray, steps: int, threshold: float
) -> np.ndarray:  # [A, B], [A, B], [A] steps already spent on the block -> [A, B]
    """The step's quota of the surest open positions, leftmost first among equals, and any others above `threshold`."""
    each, extra = divmod(is_open.shape[1], steps)
    quota = each + (step < extra)  # [A]; the first steps take any remainder.
    surest_first = np.where(is_open, -confidence, np.inf).argsort(kind="stable")
    rank = surest_first.argsort()
    return is_open & ((rank < quota[:, None]) | (confidence > threshold))


def rounds(steps: np.ndarray, shrink: int) -> np.ndarray:  # [B] -> [B]
    """A round is `shrink` of a block's distinct steps, numbered from 0. Prompt tokens come before all: -1."""
    return np.where(steps > 0, np.unique(steps[steps > 0]).searchsorted(steps) // shrink, -1)


def block_states(steps: np.ndarray, args: Args, rng: np.random.RandomState) -> list[tuple[np.ndarray, np.ndarray]]:
    """The states in which one block is scored, each as (masked [B], scored [B])."""
    method = args.method or {"rl": "trace", "sft": "random_masking"}[args.objective]
    if method == "trace":  # A round's tokens are scored with only the earlier rounds showing.
        round_of = rounds(steps, args.shrink)
        return [(round_of >= index, round_of == index) for index in range(round_of.max() + 1)]
    heads = rng.random_sample(len(steps)) < rng.uniform(args.min_mask_rate, args.max_mask_rate)
    masks = [(steps > 0) & side for side in ([heads, ~heads] if method == "coupled" else [heads])]
    return [(masked, masked) for masked in masks]


class Trace(NamedTuple):
    """A response as the trainer gets it: the clean blocks, then one block for each state."""

    tokens: np.ndarray  # [T]
    positions: np.ndarray  # [T]
    clean: int  # How many of the tokens are the trunk.
    scored: np.ndarray  # [N] indices into tokens. The logits are not shifted: output i predicts token i.
    labels: np.ndarray  # [N]


def lay_out(response: Response, model: Diffusion, args: Args, rng: np.random.RandomState) -> Trace:
    size, first = model.train_block_size, len(response.prompt)
    unwritten = -(first + len(response.tokens)) % size  # A larger training block may reach past what was sampled.
    text = np.array(response.prompt + response.tokens + [model.mask] * unwritten)
    steps = np.array([0] * first + response.steps + [max(response.steps) + 1] * unwritten)
    counts = (first <= np.arange(len(text))) & (np.arange(len(text)) < first + response.length)
    if args.scored_end_tokens is not None:
        counts[np.flatnonzero(counts & (text == model.padding))[args.scored_end_tokens :]] = False

    states = []  # (positions, tokens, scored), [B] each
    for block in np.arange(len(text)).reshape(-1, size)[first // size :]:
        for masked, scored in block_states(steps[block], args, rng):
            if (scored & counts[block]).any():
                states.append((block, np.where(masked, model.mask, text[block]), scored & counts[block]))
    places, noisy, scored = (np.array([state[part] for state in states], int).ravel() for part in range(3))
    clean = int(places[-size]) if states else 0  # Up to the last scored block, which no state sees clean.
    where = np.flatnonzero(scored)
    tokens, positions = np.concatenate([text[:clean], noisy]), np.concatenate([np.arange(clean), places])
    return Trace(tokens, positions, clean, clean + where, text[places[where]])


def attention_rule(trunk: Tensor, fork: Tensor, block_size: int) -> Callable:
    """Token q sees its own block, and the clean blocks at earlier positions.

    For each token, [T]: the index at which its clean text begins (`trunk`), and at which that text reaches the token's
    own block (`fork`). Everything is laid out in whole blocks, so an index divided by B names a block.
    """

    def sees(batch: Any, head: Any, q: Tensor, k: Tensor) -> Tensor:
        return (q // block_size == k // block_size) | ((trunk[q] <= k) & (k < fork[q]))

    return sees


def group_advantages(rewards: np.ndarray, kind: str) -> np.ndarray | None:
    """A task's standardised rewards, or None if the group is not trained on. Math wants some right and some wrong."""
    if np.ptp(rewards) == 0 or (kind == "math" and not 0.2 <= rewards.mean() <= 0.8):
        return None
    return (rewards - rewards.mean()) / rewards.std()


def token_losses(logprobs: Tensor, old: Tensor, advantages: Tensor, args: Args) -> Tensor:  # [N] each -> [N]
    delta = (logprobs - old).clamp(-10, 10)
    ratio, clipped = delta.exp(), delta.exp().clamp(1 - args.clip_epsilon, 1 + args.clip_epsilon)
    kl = (-delta).exp() - 1 + delta if args.kl_estimator == "k3" else logprobs - old
    return -torch.minimum(ratio * advantages, clipped * advantages) + args.kl_weight * kl


def learning_rate(done: int, total: int, peak: float, warmup_ratio: float, schedule: str) -> float:
    """The rate for the update that follows `done` others."""
    warmup = math.ceil(warmup_ratio * total)
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / (total - warmup)
    return peak * {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[schedule]


# ---- Tasks and rewards ----

Task = dict[str, Any]  # `kind`, and the record's fields that grading needs.

# As the models were trained for RL, there is no newline after `assistant`.
CHAT = "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant"
FENCE = "Give the whole program in one ```python code block."
INSTRUCTIONS = {
    "math": "\n\nWork through it step by step, then give the final answer inside \\boxed{}.",
    "stdio": f"\n\nWrite a Python program that reads standard input and prints the result. {FENCE}",
    "function": f"\n\n{FENCE}",
    "exact": "",
}


def read_task(record: dict[str, Any]) -> Task:
    def texts(key: str) -> list[str]:
        if not (items := parsed(record.get(key), list, f"`{key}`")):
            raise UserError(f"`{key}` is empty, so any program would pass")
        return [text_in({key: item}, key, MOST_ROW) for item in items]  # Never tokenised, so they may be long.

    method, seconds = record.get("test_method"), record.get("test_time_limit", 1)
    if method is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise UserError(f"`test_time_limit` must be a number of seconds, not {seconds!r}")
    if method == "stdio":
        if len(inputs := texts("test_input")) != len(outputs := texts("test_output")):
            raise UserError(f"{len(inputs)} of `test_input` but {len(outputs)} of `test_output`")
        return {"kind": "stdio", "inputs": inputs, "outputs": outputs, "seconds": seconds}
    if method == "function":
        prefix = text_in(record, "prefix").removesuffix("\n") if "prefix" in record else ""
        return {"kind": "function", "tests": texts("test_list"), "prefix": prefix, "seconds": seconds}
    if method is not None:
        raise UserError(f"`test_method` must be stdio or function, not {method!r}")
    if "ground_truth_answer" in record:
        return {"kind": "math", "answer": text_in(record, "ground_truth_answer")}
    if not record.keys() & {"answer", "response"}:
        raise UserError(f"expected `ground_truth_answer`, `test_method` or `answer`; found {list(record)}")
    return {"kind": "exact", "answer": text_in(record, "answer" if "answer" in record else "response")}


class Tasks:
    """A data set's prompts, any demonstrations, and what grading needs, in a table that a node's ranks share."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: Diffusion, args: Args, held_out: bool) -> None:
        source, split = (str(args.eval_data), args.eval_split) if held_out else (str(args.data), args.data_split)
        self.tokenizer, self.model, self.args, self.held_out = tokenizer, model, args, held_out
        try:
            template = args.prompt_template and Path(args.prompt_template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read --prompt-template: {error}") from error
        if template is not None and "{question}" not in template:
            raise UserError(f"{args.prompt_template} has no {{question}} field")
        self.template = template and template.removesuffix("\n")  # Editors add one.
        is_authors = source.startswith("Gen-Verse/") and not Path(source).exists()  # One JSON array, too big for Arrow.
        rows = read_rows(storage.fetch_hub_json(source) if is_authors else source, split, held_out)
        self.table = Table(rows, self.encode)
        say(f"{source}: " + ", ".join(f"{count:,} {what}" for what, count in sorted(self.table.counts.items())))
        if len(self.table) < (needed := 1 if held_out else args.batch_size):
            raise UserError(f"{source} gives {len(self.table)} tasks, and a step needs {needed}")

    def encode(self, raw: Any, counts: Counter[str]) -> list[np.ndarray] | None:
        record = fields_of(raw, "a task")
        task, question = read_task(record), text_in(record, "question")
        template = self.template or CHAT.replace("{question}", "{question}" + INSTRUCTIONS[task["kind"]])
        text = template.replace("{question}", question)  # Not str.format: templates and questions are full of braces.
        text += f"\n{task['prefix']}" if task.get("prefix") else ""
        text += "<think>" if self.args.start_with_think and task["kind"] in ("math", "stdio") else ""
        prompt = self.token_ids(text)
        shown, steps = self.demonstration(record) if self.args.objective == "sft" and not self.held_out else ([], [])
        if not self.held_out and (len(prompt) > self.args.max_prompt_length or len(shown) > self.args.max_new_tokens):
            counts["left out, past --max-prompt-length or --max-new-tokens"] += 1
            return None
        counts[f"{task['kind']} tasks"] += 1
        stored = json.dumps(task).encode()  # The table holds int32, so it is padded to a multiple of 4 bytes.
        return [*map(np.array, (prompt, shown, steps)), np.frombuffer(stored + b" " * (-len(stored) % 4), np.int32)]

    def demonstration(self, record: dict[str, Any]) -> tuple[list[int], list[int]]:
        """The response to imitate, ending its turn, and the order of its tokens: as given, or left to right."""
        end = self.tokenizer.get_added_vocab().get("<|im_end|>")
        key = "answer" if "answer" in record and "response" not in record else "response"
        tokens = [*self.token_ids(text_in(record, key)), end if end in self.model.stops else min(self.model.stops)]
        steps = parsed(record.get("reveal_steps", list(range(1, len(tokens) + 1))), list, "`reveal_steps`")
        if len(steps) != len(tokens) or not all(isinstance(step, int) and step > 0 for step in steps):
            raise UserError(f"`reveal_steps` must be {len(tokens)} steps from 1: one per token, and one for the stop")
        return tokens, steps

    def token_ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def task(self, index: int) -> Task:
        return json.loads(self.table[index][3].tobytes())

    def response(self, index: int) -> Response:
        """An empty response to a task or, for SFT, its demonstration, padded to the end of its block."""
        prompt, tokens, steps = (array.tolist() for array in self.table[index][:3])
        if not tokens:
            return Response(index, prompt)
        fill = -(len(prompt) + len(tokens)) % self.model.train_block_size
        tokens, steps = tokens + [self.model.padding] * fill, steps + [max(steps) + 1] * fill
        return Response(index, prompt, tokens, steps, length=len(tokens))


def last_boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds, if its braces balance."""
    _, found, rest = text.rpartition("\\boxed{")
    depths = itertools.accumulate((character == "{") - (character == "}") for character in rest)
    end = next((index for index, depth in enumerate(depths) if depth < 0), None)
    return rest[:end] if found and end is not None else None


def last_program(text: str) -> str | None:
    """What the last closed ```python fence holds."""
    programs = re.findall(r"```python((?:(?!```).)*)```(?!python)", text, re.DOTALL)
    return programs[-1].strip() if programs else None


def same_math(answer: str, expected: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    bases = {match[1] for text in (answer, expected) if (match := re.search(r"\d_\{?(\d+)", text))}
    if len(bases) > 1:  # math-verify takes 52_8 to equal 52_9.
        return False
    gold, given = (parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()]) for text in (expected, answer))
    return answer.strip() == expected.strip() or verify(gold, given)


def score(task: Task, text: str) -> float:
    """From 0 to 1: whether the answer is right or, for code, the share of tests passed."""
    if task["kind"] == "exact":
        return float(text.strip() == task["answer"].strip())
    if task["kind"] == "math":
        return float((answer := last_boxed(text)) is not None and same_math(answer, task["answer"]))
    if (program := last_program(task.get("prefix", "") + text)) is None:
        return 0.0
    if task["kind"] == "function":  # One limit for all the tests, and 2 seconds to start.
        return float(np.mean(sandbox.run_tests(program, task["tests"], task["seconds"] + 2)[0]))

    def passes(given: str, expected: str) -> bool:
        limits = sandbox.Limits(task["seconds"], output_bytes=2**20 + 2 * len(expected.encode()))
        outcome = sandbox.run([sandbox.PYTHON, "main.py"], given.encode(), limits, {"main.py": program.encode()})
        return outcome.exit_code == 0 and outcome.stdout.split() == expected.encode().split()

    return float(np.mean(list(map(passes, task["inputs"], task["outputs"]))))


def grade(responses: list[Response], tasks: Tasks, workers: int) -> None:
    """Fill in each response's text and reward."""
    ends, task_of = tasks.model.stops | tasks.model.eos, functools.cache(tasks.task)
    for response in responses:
        tokens = itertools.takewhile(lambda token: token not in ends, response.tokens[: response.length])
        response.text = str(tasks.tokenizer.decode(list(tokens)))

    def fill(response: Response) -> None:
        task = task_of(response.task)
        response.reward = score(task, response.text)
        response.correct = response.reward == 1
        if task["kind"] == "math" and not tasks.held_out and response.length >= tasks.args.max_new_tokens - 5:
            response.reward = 0.0  # Right or not, it ran out of room.

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(fill, (response for response in responses if task_of(response.task)["kind"] != "math")))
    for response in responses:
        if task_of(response.task)["kind"] == "math":  # On this thread, since math-verify times itself with a signal.
            fill(response)


# ---- Model: attention over clean blocks and their states, and the head ----

QUERY_CHUNK = 256  # Queries per explicit mask.
HEAD_CHUNK = 1024  # Positions per slice of logits.


class Layout:
    """Traces end to end in one unpadded sequence, with the two integers per token that `attention_rule` reads."""

    def __init__(self, traces: list[Trace], block_size: int, device: torch.device) -> None:
        def joined(arrays: Iterable[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(list(arrays))).to(device, torch.long)

        starts = np.cumsum([0] + [len(trace.tokens) for trace in traces[:-1]])
        self.tokens, self.positions = joined(t.tokens for t in traces), joined(t.positions for t in traces)
        self.scored = joined(start + trace.scored for start, trace in zip(starts, traces, strict=True))
        self.labels = joined(trace.labels for trace in traces)
        self.trunk = joined(np.full(len(trace.tokens), start) for start, trace in zip(starts, traces, strict=True))
        self.fork = self.trunk + self.positions // block_size * block_size
        self.block_size = block_size
        self.block_mask: BlockMask | None = None  # The layers share it.
        self.keys_and_values: list[Tensor] | None = None  # A list to fill, when the sampler computes a prompt.

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:  # [1, H, T, D]
        """No path builds a T x T mask."""
        if self.keys_and_values is not None:
            self.keys_and_values.append(torch.cat([key, value]))
        return (self.attend_in_blocks if query.is_cuda else self.attend_in_slices)(query, key, value, scale)

    def attend_in_slices(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        sdpa = functools.partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
        sees = attention_rule(self.trunk, self.fork, self.block_size)

        def masked(queries: Tensor, first: int) -> Tensor:
            q = torch.arange(first, first + queries.size(2))
            trunk = int(self.trunk[first])  # Of earlier keys, only this trace's clean ones can be seen.
            fork = int(self.fork[q][self.trunk[q] == trunk].max())
            k = torch.cat([torch.arange(trunk, min(fork, first)), q])
            return sdpa(queries, key[:, :, k], value[:, :, k], attn_mask=sees(None, None, q[:, None], k))

        size = math.ceil(QUERY_CHUNK / self.block_size) * self.block_size
        chunks = zip(query.split(size, dim=2), itertools.count(0, size))
        # Recomputed for the backward pass: otherwise every chunk would keep a copy of the clean keys.
        return torch.cat([checkpoint(masked, *chunk, use_reentrant=False) for chunk in chunks], dim=2)

    def attend_in_blocks(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """FlexAttention, padded to a power of two so that few lengths are compiled. Padding sees only padding."""
        length = query.size(2)
        size = max(128, 1 << (length - 1).bit_length())
        if self.block_mask is None:
            trunk, fork = (F.pad(column, (0, size - length)) for column in (self.trunk, self.fork))
            sees = attention_rule(trunk, fork, self.block_size)
            self.block_mask = compiled(create_block_mask)(sees, None, None, size, size, query.device)
        padded = (F.pad(tensor, (0, 0, 0, size - length)).contiguous() for tensor in (query, key, value))
        output = compiled(flex_attention)(*padded, block_mask=self.block_mask, scale=scale, enable_gqa=True)
        return output[:, :, :length]


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, context: Layout | Cache, **options: Any
) -> tuple[Tensor, None]:
    """Stands in for the model's attention."""
    return context.attend(module.layer_idx, query, key, value, options["scaling"]).transpose(1, 2), None


@functools.cache
def compiled(function: Callable) -> Callable:
    """With fullgraph, running out of recompilations is an error rather than a silent return to dense attention."""
    fast = torch.compile(function, dynamic=False, fullgraph=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=128):  # It is per thread, and autograd has threads of its own.
            return fast(*args, **kwargs)

    return call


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
        self.lm = with_our_attention(lm)

    def forward(self, layout: Layout) -> Tensor:  # -> [N] log-probs of the scored tokens
        inputs = {"input_ids": layout.tokens[None], "position_ids": layout.positions[None]}
        hidden = self.lm.model(**inputs, context=layout, use_cache=False).last_hidden_state[0]  # [T, width]
        logprobs = chunked_logprobs(self.lm, hidden[layout.scored], layout.labels[:, None])
        return logprobs[:, 0].clone()  # FSDP warns of outputs that are views.


def load_config(folder: Path) -> PreTrainedConfig:
    """SDAR has Qwen3's layers and weight names. Only its mask differs, so no remote code is needed."""
    from transformers import Qwen3Config

    stored = json.loads((folder / "config.json").read_bytes())
    if stored.get("model_type") not in ("sdar", "qwen3"):
        raise UserError(f"model type {stored.get('model_type')!r} is not supported: only sdar, and qwen3 in its role")
    stale = "model_type", "auto_map", "attn_implementation", "_attn_implementation"
    kept = {key: value for key, value in stored.items() if key not in stale}
    config = Qwen3Config.from_dict(kept | {"architectures": ["Qwen3ForCausalLM"]})
    rope: Any = config.rope_parameters
    if config.sliding_window or config.attention_dropout or rope["rope_type"] in ("dynamic", "longrope"):
        raise UserError("sliding windows, attention dropout and RoPE that changes with length are not supported")
    return config


def describe(folder: Path, tokenizer: PreTrainedTokenizerBase, args: Args) -> Diffusion:
    def first(*choices: Any) -> Any:
        return next((choice for choice in choices if choice is not None), None)

    config, generation = load_config(folder), folder / "generation_config.json"
    size = first(args.block_size, getattr(config, "block_size", None), 4)
    named = tokenizer.mask_token_id, tokenizer.get_added_vocab().get("<|MASK|>")
    if (mask := first(args.mask_token_id, getattr(config, "mask_token_id", None), *named)) is None:
        raise UserError(f"{args.model} names no mask token: give --mask-token-id")
    listed = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
    eos = np.ravel(first(listed, config.eos_token_id, tokenizer.eos_token_id, [])).tolist()
    stops = list(args.stop_token_ids) or eos
    if not stops or mask in stops or not all(0 <= token < config.vocab_size for token in (mask, *stops)):
        raise UserError(f"the mask token {mask} and the stop tokens {stops} must differ, and be in the vocabulary")
    sizes = size, args.denoising_steps or size, args.train_block_size or size
    padding = first(tokenizer.pad_token_id, tokenizer.eos_token_id, stops[0])
    return Diffusion(*sizes, mask, padding, frozenset(stops), frozenset(eos))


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


# ---- The sampler ----


class Cache:
    """Keys and values, in one slot per active sequence.

    Each forward writes its block's over the last one's, so a full block must be fed once more to commit it. That takes
    no forward of its own: it rides along with the next block's first step, as one of C extra rows.
    """

    def __init__(self, lm: Any, length: int, most_slots: int, budget_gib: float) -> None:
        config = lm.config
        shape = config.num_hidden_layers, 2, config.num_key_value_heads, length, config.head_dim
        if (fit := int(budget_gib * 2**30 / (math.prod(shape) * lm.dtype.itemsize))) == 0:
            raise UserError(f"--engine-memory-gib {budget_gib} does not hold one sequence of {length} tokens")
        self.slots = torch.zeros(min(fit, most_slots), *shape, dtype=lm.dtype, device=lm.device)
        self.heads_per_key = config.num_attention_heads // config.num_key_value_heads

    def aim(self, starts: list[int], block_size: int, commits: Sequence[int] = ()) -> Tensor:  # -> [A + C, B] positions
        """Say where the block of each of the first A slots begins, and which slots also feed the block before it."""
        index, count = torch.arange(max(starts) + block_size, device=self.slots.device), len(starts)
        firsts = index.new_tensor([*starts, *(starts[slot] - block_size for slot in commits)])
        self.slot_of, self.positions = index.new_tensor([*range(count), *commits]), firsts[:, None] + index[:block_size]
        # A slot's keys are read once, for a pair of rows: its block, and its commit or else its block again.
        extra = {slot: count + row for row, slot in enumerate(commits)}
        self.pairs = index.new_tensor([(slot, extra.get(slot, slot)) for slot in range(count)])  # [A, 2]
        last = self.positions[self.pairs, -1].repeat_interleave(self.heads_per_key * block_size, dim=1)
        self.visible = torch.where(index <= last[:, None, :, None], 0, -math.inf).to(self.slots.dtype)
        return self.positions

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:  # [A + C, H, B, D]
        count = len(self.pairs)
        keys, values = self.slots[:count, layer, :, :, : self.visible.size(-1)].unbind(1)
        for cached, new in ((keys, key), (values, value)):
            cached[self.slot_of[:, None], :, self.positions] = new.transpose(1, 2)
        # A block's queries all see the same keys, so the heads that share a key head can be more queries of one head.
        folded = query.reshape(*key.shape[:2], -1, key.size(-1))[self.pairs].transpose(1, 2).flatten(2, 3)
        # Not cuDNN's kernel, which plans anew for every shape.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            output = F.scaled_dot_product_attention(folded, keys, values, self.visible, scale=scale)
        current, earlier = output.chunk(2, dim=2)
        return torch.cat([current, earlier[self.slot_of[count:]]]).reshape(query.shape)


class Writer:
    """One active sequence, and its current block."""

    def __init__(self, response: Response, seed: list[int], model: Diffusion) -> None:
        self.response, self.model, self.rng, self.step = response, model, np.random.RandomState(seed), 0
        self.start = len(response.prompt) // model.block_size * model.block_size
        self.uncommitted: np.ndarray | None = None  # The block before this one, until it has been fed whole.
        self.open_block(response.prompt[self.start :])

    def open_block(self, given: list[int]) -> None:
        size = self.model.block_size
        self.tokens = np.array(given + [self.model.mask] * (size - len(given)))
        self.is_open = np.arange(size) >= len(given)  # A flag, not a token id: the model may draw the mask token too.
        self.given, self.opened_at = len(given), self.step
        self.steps, self.logprobs = np.zeros(size, int), np.zeros(size)

    def advance(self, revealed: np.ndarray, drawn: np.ndarray, logprobs: np.ndarray, most_tokens: int) -> bool:
        """Take in one forward's result, [B] each. Returns whether the response is finished."""
        self.step, self.uncommitted = self.step + 1, None
        self.tokens[revealed], self.logprobs[revealed] = drawn[revealed], logprobs[revealed]
        self.steps[revealed], self.is_open[revealed] = self.step, False
        if self.is_open.any():
            return False
        response, before = self.response, len(self.response.tokens)
        response.tokens += self.tokens[self.given :].tolist()
        response.steps += self.steps[self.given :].tolist()
        response.logprobs += self.logprobs[self.given :].tolist()
        ends = [i + 1 for i in range(before, len(response.tokens)) if response.tokens[i] in self.model.stops]
        response.length = min(*ends, most_tokens, len(response.tokens))
        self.start, self.uncommitted = self.start + self.model.block_size, self.tokens
        self.open_block([])
        return bool(ends) or len(response.tokens) >= most_tokens


def draw(lm: Any, hidden: Tensor, uniform: Tensor, args: Args) -> Tensor:  # [N, width], [N] -> [N, 3] in fp64
    """A token for each position, its confidence (the chance that it had), and its log-prob as the trainer scores it."""
    logits = logits_of(lm, hidden)
    logprobs = logits.log_softmax(-1)
    if args.temperature == 0:
        probabilities, tokens = logprobs.exp(), logits.argmax(-1, keepdim=True)
    else:  # By the inverse CDF, since each sequence brings its own random numbers, whatever else is in the batch.
        probabilities = filtered(logits, args.temperature, args.top_k, args.top_p)
        totals = probabilities.cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(totals, uniform[:, None] * totals[:, -1:], right=True).clamp(max=totals.size(1) - 1)
    return torch.cat([tokens.double(), probabilities.gather(-1, tokens), logprobs.gather(-1, tokens)], dim=1)


@torch.no_grad()
def sample(lm: Any, responses: list[Response], seeds: list[list[int]], model: Diffusion, args: Args) -> int:
    """Write the responses, with a whole copy of the model, and return the number of token positions computed."""
    size, computed = model.block_size, 0
    longest = max(len(response.prompt) for response in responses) + args.max_new_tokens + size
    cache = Cache(lm, longest, min(args.max_active, len(responses)), args.engine_memory_gib)
    waiting = deque(Writer(response, seed, model) for response, seed in zip(responses, seeds, strict=True))
    active: list[Writer] = []

    @functools.lru_cache(maxsize=1)  # A group's responses wait next to each other.
    def prefill(tokens: tuple[int, ...]) -> Tensor:  # -> [layers, 2, heads, tokens, size]
        nonlocal computed
        nothing, computed = np.arange(0), computed + len(tokens)
        prompt = Trace(np.array(tokens), np.arange(len(tokens)), len(tokens), nothing, nothing)
        layout = Layout([prompt], size, lm.device)
        layout.keys_and_values = []
        lm.model(input_ids=layout.tokens[None], position_ids=layout.positions[None], context=layout, use_cache=False)
        return torch.stack(layout.keys_and_values)

    while waiting or active:
        while waiting and len(active) < len(cache.slots):
            active.append(writer := waiting.popleft())
            if whole_blocks := tuple(writer.response.prompt[: writer.start]):
                cache.slots[len(active) - 1, ..., : writer.start, :] = prefill(whole_blocks)

        commits = {slot: writer.uncommitted for slot, writer in enumerate(active) if writer.uncommitted is not None}
        blocks = np.stack([*(writer.tokens for writer in active), *commits.values()])  # [A + C, B]
        is_open, computed = np.stack([writer.is_open for writer in active]), computed + blocks.size  # [A, B]
        positions = cache.aim([writer.start for writer in active], size, list(commits))
        inputs = {"input_ids": torch.from_numpy(blocks).to(lm.device), "position_ids": positions}
        hidden = lm.model(**inputs, context=cache, use_cache=False).last_hidden_state.flatten(0, 1)
        uniform = np.concatenate([writer.rng.random_sample(writer.is_open.sum()) for writer in active])
        chunks = (torch.from_numpy(a).to(lm.device).split(HEAD_CHUNK) for a in (np.flatnonzero(is_open), uniform))
        results = np.zeros((*is_open.shape, 3))
        draws = [draw(lm, hidden[indices], numbers, args) for indices, numbers in zip(*chunks, strict=True)]
        results[is_open] = torch.cat(draws).cpu().numpy()  # The step's one wait for the device.
        if np.isnan(results).any():
            raise UserError("the model's probabilities are NaN: check its weights and --temperature")

        drawn, confidence, logprobs = results.transpose(2, 0, 1)
        spent = np.array([writer.step - writer.opened_at for writer in active])
        threshold = args.threshold if args.strategy == "dynamic" else math.inf
        revealed = to_reveal(confidence, is_open, spent, model.denoising_steps, threshold)
        for slot in reversed(range(len(active))):
            if active[slot].advance(revealed[slot], drawn[slot], logprobs[slot], args.max_new_tokens):
                last = active.pop()  # It moves into the free slot, so that the active ones stay together.
                if slot < len(active):
                    active[slot] = last
                    cache.slots[slot, ..., : last.start, :] = cache.slots[len(active), ..., : last.start, :]
    return computed


def whole_copy(lm: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """The current weights, gathered once, so that each rank samples alone and at its own pace."""
    from accelerate import init_empty_weights
    from transformers import Qwen3ForCausalLM

    with init_empty_weights(include_buffers=False):
        copy = Qwen3ForCausalLM(lm.config)
    gather = functools.cache(lambda weight: pretrained.whole(weight, dtype))  # A tied weight is gathered once.
    weights = {name: gather(weight) for name, weight in lm.named_parameters(remove_duplicate=False)}
    copy.load_state_dict(weights, assign=True)
    return copy.to(device).eval()


def roll_out(
    policy: Any, tasks: Tasks, chosen: list[int], count: int, step: int, args: Args, device: torch.device
) -> tuple[list[list[Response]], int]:
    """`count` graded responses for each chosen task, on every rank, and the token positions computed by all."""
    lm, workers = whole_copy(policy.lm, compute_dtype(args, device), device), sandbox.default_workers()

    def my_part() -> tuple[list[Response], int]:
        jobs = list(itertools.product(chosen[dist.get_rank() :: dist.get_world_size()], range(count)))
        responses, seeds = [tasks.response(task) for task, _ in jobs], [[args.seed, step, *job] for job in jobs]
        computed = sample(lm, responses, seeds, tasks.model, args) if jobs else 0
        grade(responses, tasks, args.sandbox_workers or workers)
        return responses, computed

    torch.cuda.empty_cache()
    parts = ranks.on_every_rank(my_part)  # This wait has no time limit.
    lm = None
    torch.cuda.empty_cache()  # Or training would settle in the cache's one huge segment, and the next would not fit.
    groups: dict[int, list[Response]] = {task: [] for task in chosen}
    for response in (response for responses, _ in parts for response in responses):
        groups[response.task].append(response)
    return list(groups.values()), sum(computed for _, computed in parts)


# ---- Training and evaluation ----


class MicroBatch(NamedTuple):
    traces: list[Trace]
    advantages: Tensor  # [N]


def micro_batches(update: list[tuple[Response, int]], model: Diffusion, args: Args) -> Iterator[MicroBatch]:
    """This rank's part of an update's (response, seed) pairs. All ranks get as many pieces, or FSDP hangs."""
    by_length = sorted(update, key=lambda pair: -len(pair[0].prompt) - pair[0].length)  # So that ranks finish together.
    mine, nothing = by_length[dist.get_rank() :: dist.get_world_size()], np.arange(0)
    filler = Trace(np.zeros(model.train_block_size), np.arange(model.train_block_size), 0, nothing, nothing)
    for first in range(0, math.ceil(len(update) / dist.get_world_size()), args.micro_batch_size):
        part = mine[first : first + args.micro_batch_size]
        traces = [lay_out(response, model, args, np.random.RandomState(seed)) for response, seed in part]
        counts = np.array([len(trace.labels) for trace in traces], int)
        advantages = np.repeat([response.advantage for response, _ in part], counts)
        yield MicroBatch([trace for trace in traces if len(trace.labels)] or [filler], torch.tensor(advantages).float())


def learn(
    policy: Any,
    optimizer: torch.optim.Optimizer,
    responses: list[Response],
    step: int,
    model: Diffusion,
    args: Args,
    device: torch.device,
) -> tuple[dict[str, float], int]:
    """Several updates from one rollout. Returns their mean metrics, and the token positions computed by all ranks."""
    rng = np.random.RandomState([args.seed, step, 1])
    pairs = [(responses[index], rng.randint(2**31)) for index in rng.permutation(len(responses))]
    updates = [pairs[first : first + args.update_size] for first in range(0, len(pairs), args.update_size)]
    pieces = [list(micro_batches(its_pairs, model, args)) for its_pairs in updates]
    totals = torch.zeros(5, dtype=torch.float64, device=device)
    loss_sum, computed, scored, clipped, kl = (totals[i] for i in range(5))  # Views, so that one all-reduce serves.
    is_rl = args.objective == "rl"

    def logprobs_of(piece: MicroBatch) -> Tensor:
        layout = Layout(piece.traces, model.train_block_size, device)
        computed.add_(len(layout.tokens))
        return policy(layout)

    # p_old, before anything moves. The first update is made from that very policy, so it supplies its own.
    with torch.no_grad():
        later = range(1, len(updates) if is_rl else 0)
        old = {(u, i): logprobs_of(piece) for u in later for i, piece in enumerate(pieces[u])}
    policy.reshard()

    outcomes = []
    for u in list(range(len(updates))) * args.update_epochs:
        for i, piece in enumerate(pieces[u]):
            policy.set_requires_all_reduce(i == len(pieces[u]) - 1)  # HSDP's replicas need to talk only once an update.
            logprobs = logprobs_of(piece)
            before = old.setdefault((u, i), logprobs.detach())
            losses = token_losses(logprobs, before, piece.advantages.to(device), args) if is_rl else -logprobs
            loss = losses.sum() / (len(updates[u]) * args.max_new_tokens)  # Every token weighs the same.
            (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, and the shares must add.
            delta = logprobs.detach() - before
            loss_sum += loss.detach()
            scored += len(delta)
            clipped += ((delta.exp() - 1).abs() > args.clip_epsilon).sum()
            kl += ((-delta).exp() - 1 + delta).sum()
        outcomes.append(update(optimizer, args.max_grad_norm, policy.parameters()))

    dist.all_reduce(totals)
    norms = [outcome["grad_norm"] for outcome in outcomes if not outcome["skipped"]]
    metrics = {"loss": float(loss_sum) / len(outcomes)} | ({"grad_norm": sum(norms) / len(norms)} if norms else {})
    metrics |= {"updates": len(norms), "skipped": len(outcomes) - len(norms)}
    if is_rl:
        metrics |= {"clipped": float(clipped / scored.clamp(min=1)), "kl": float(kl / scored.clamp(min=1))}
    return metrics | {"tokens": int(scored)}, int(computed)


def train_step(
    policy: Any, optimizer: torch.optim.Optimizer, tasks: Tasks, step: int, args: Args, device: torch.device
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Sample, grade, and learn from the groups that can be learnt from. Returns the metrics and samples to read."""
    began, rng = time.perf_counter(), np.random.default_rng([args.seed, step, 0])
    chosen = rng.choice(len(tasks.table), args.batch_size, replace=False).tolist()
    metrics, shown, computed = dict[str, float](), list[dict[str, Any]](), 0
    if args.objective == "sft":
        kept = [tasks.response(task) for task in chosen]
    else:
        (groups, computed), kept = roll_out(policy, tasks, chosen, args.group_size, step, args, device), []
        for group in groups:
            advantages = group_advantages(np.array([r.reward for r in group]), tasks.task(group[0].task)["kind"])
            if advantages is not None:
                advantages = rng.permutation(advantages) if args.shuffle_rewards else advantages
                for response, advantage in zip(group, advantages.tolist(), strict=True):
                    response.advantage = advantage
                kept += group
        metrics = summary(groups) | {"groups_kept": len(kept) // args.group_size, "updates": 0, "skipped": 0}
        shown = readable(groups[: args.logged_tasks], tasks, "train")
    if kept:
        learnt, trained = learn(policy, optimizer, kept, step, tasks.model, args, device)
        metrics, computed = metrics | learnt, computed + trained
    else:  # Every rank has every group, so all come here together.
        warn(f"step {step} trains nothing: every group's rewards were alike, or for math too nearly so")
    metrics["lr"] = optimizer.param_groups[0]["lr"]
    return {f"train/{name}": value for name, value in metrics.items()} | performance(began, computed, device), shown


def summary(groups: list[list[Response]]) -> dict[str, float]:
    responses = [response for group in groups for response in group]
    columns = [(r.reward, r.correct, r.length, max(r.steps[: r.length])) for r in responses]
    reward, accuracy, length, steps = np.mean(columns, axis=0).tolist()
    return {"reward": reward, "accuracy": accuracy, "length": length, "tokens_per_step": length / steps}


def readable(groups: list[list[Response]], tasks: Tasks, split: str) -> list[dict[str, Any]]:
    return [
        {"split": split, "task": r.task, "prompt": tasks.tokenizer.decode(r.prompt), "text": r.text, "reward": r.reward}
        | {"advantage": r.advantage, "response_ids": r.tokens[: r.length], "reveal_steps": r.steps[: r.length]}
        for group in groups
        for r in group
    ]


def evaluate(
    policy: Any, tasks: Tasks, args: Args, device: torch.device
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """One pass over the tasks for each pair of strategy and top-k. Every evaluation uses the same seeds."""
    metrics, shown = dict[str, float](), []
    temperature = args.temperature if args.eval_temperature is None else args.eval_temperature
    for strategy, top_k in zip(args.eval_strategies, args.eval_top_k, strict=True):
        settings = dataclasses.replace(args, strategy=strategy, top_k=top_k, temperature=temperature)
        groups, _ = roll_out(policy, tasks, list(range(len(tasks.table))), args.eval_samples, 0, settings, device)
        name = f"eval/{strategy}_top{top_k}"
        metrics |= {f"{name}/{what}": value for what, value in summary(groups).items()}
        shown += readable(groups, tasks, name)
    return metrics, shown


def main(args: Args) -> None:
    device = init_distributed(args.collective_timeout)
    if args.objective == "rl" and not args.eval_only and (args.temperature == 0 or args.top_k == 1):
        warn("at --temperature 0 or --top-k 1 a task's responses are all alike, so nothing will be learnt")
    store = None if args.dry_run else RunStore(args)

    # Whatever is wrong with the data or the sandbox is found before the weights are even downloaded.
    folder = storage.fetch_model(args.model, weights=False)
    tokenizer = pretrained.load_tokenizer(folder)
    model, context = describe(folder, tokenizer, args), load_config(folder).max_position_embeddings
    held_out = Tasks(tokenizer, model, args, held_out=True) if args.eval_data else None
    data = held_out if held_out and args.eval_only else Tasks(tokenizer, model, args, held_out=False)
    for tasks in filter(None, (held_out, data if args.objective == "rl" else None)):
        if tasks.table.counts.keys() & {"stdio tasks", "function tasks"}:
            ranks.on_every_rank(sandbox.check)
        if (longest := tasks.table.sizes[:, 0].max() + args.max_new_tokens) > context:
            warn(f"a prompt and its response can reach {longest:,} tokens, and the model's context is {context:,}")
    example, total = data.response(0), 0 if args.eval_only else args.max_steps
    say(f"--- the first prompt ---\n{tokenizer.decode(example.prompt)}⟦{tokenizer.decode(example.tokens) or '…'}⟧")
    say(f"{total} steps; blocks of {model.block_size}, mask token {model.mask}, stop tokens {sorted(model.stops)}")
    if store is None:
        return

    folder = storage.fetch_model(args.model)
    policy = load_sharded(folder, Policy, args, device).train()
    policy.lm.config.update({"block_size": model.train_block_size, "mask_token_id": model.mask})  # For the export.
    policy.lm.generation_config.eos_token_id = sorted(model.eos or model.stops)
    optimizer = make_optimizer(policy, args)
    identity = {"model": pretrained.fingerprint(folder), "data": data.table.fingerprint, "objective": args.objective}
    identity |= {name: getattr(args, name) for name in ("batch_size", "seed")}
    store.inputs["the held-out data"] = held_out and held_out.table.fingerprint
    resumed = store.resume(policy, optimizer, identity, total) if args.resume else None
    logger = Logger(args, total, resumed)
    evaluations = due_steps(args.eval_every, True, total, total)
    saves = set() if args.eval_only else due_steps(args.save_every, args.save_at_start, total, total)

    for step in range(0 if resumed is None else resumed + 1, total + 1):
        if store.is_asked_to_stop():
            store.stop(step - 1, policy, optimizer, identity)
        reports = []  # (metrics, samples)
        if step > 0:  # Step 0 trains nothing: it is the model as it came.
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step - 1, total, args.lr, args.warmup_ratio, args.lr_schedule)
            reports.append(train_step(policy, optimizer, data, step, args, device))
        if held_out and step in evaluations:
            reports.append(evaluate(policy, held_out, args, device))
        if reports:
            logger.samples(step, [sample for _, samples in reports for sample in samples])
            logger.log(step, {name: value for metrics, _ in reports for name, value in metrics.items()})
        if step in saves and args.export_every_save:
            store.export(policy.lm, tokenizer, compute_dtype(args, device), f"exports/step-{step}")
        if step in saves and args.save_optimizer:
            store.save(step, policy, optimizer, identity)

    if args.export and not args.eval_only:
        store.export(policy.lm, tokenizer, compute_dtype(args, device))
    logger.close()
    store.close()


if __name__ == "__main__":
    launch(main, Args)
