"""Supervised fine-tuning on agent conversations, with a loss flag on every turn.

An agent cloned from an expert drifts into states that the expert never showed it. On-policy expert corrections
(Lauffer et al., arXiv:2512.14895) let the student begin an episode and the expert finish it. The student's turns are
context and the expert's are trained, so the method is plain cross-entropy under an exact mask:

    loss = -(1 / N) * sum over the step's N trained tokens of log p(token | the prompt that inference would give it)

The mask is read off the chat template's own output. Some templates (Qwen3's) render a turn differently once it is
history, which usually costs one sequence per turn. Here the conversation is laid out once, as a trunk, and each such
turn is a short branch that sees a prefix of it. The loss is that of the separate sequences:

    separate sequences    a b c d E    and    a b X Y      (capitals are trained)
    computed here         a b c d E X Y                    (X and Y see a b; their positions are 2 and 3)

The paper's trainer is private. We read the settings of one run as AdamW and a mean over tokens; see docs/sft.md.

    torchrun --nproc-per-node 8 sft.py --config configs/sft_swe_agent.yaml --data trajectories.jsonl
    python sft.py --config configs/demo/sft.yaml --dry-run

Shapes: T tokens in a forward, N trained tokens, S segments (trunks and branches), H heads, D head size, V vocabulary.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from common import UserError, pretrained, storage
from common.checkpoint import RunStore
from common.config import JsonObject, due_steps, is_interval, launch, require
from common.data import Table, check_text, fields_of, parsed, read_rows
from common.logging import Logger, performance, say, warn

if TYPE_CHECKING:  # Slow imports wait until they are needed, so that --help is quick.
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase


@dataclass(frozen=True)
class Args:
    """Supervised fine-tuning on agent conversations, with a loss flag on every turn."""

    model: str
    """Hub id, folder or s3:// prefix."""
    config: str | None = None
    """YAML file of settings, or a preset's name, such as demo/sft. Flags override it."""

    data: str | None = None
    """JSONL, JSON or Parquet file, folder, s3:// prefix or hub data set (name or name:subset)."""
    data_split: str | None = None
    """Split of --data, where it has several. Default: train."""
    eval_data: str | None = None
    """Held-out conversations, in any form that --data takes."""
    eval_split: str | None = None
    """Split of --eval-data, where it has several. Default: the one that is not train."""
    chat_template: str | None = None
    """Jinja file to use in place of the model's template. The export keeps it."""
    chat_template_kwargs: JsonObject = field(default_factory=dict)
    """Template variables, such as '{"enable_thinking": false}'. A row's own take precedence."""
    loss_flags: bool = True
    """Obey per-turn flags such as mask_input_ids. Off trains every assistant turn: the paper's ablation."""
    train_flag: str | None = None
    """Name of a further per-turn flag, false on the turns not to train."""
    mask_flag: str | None = None
    """Name of a further per-turn flag, true on the turns not to train."""
    max_length: int = 32768
    """Most tokens in a sequence."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    """What becomes of a longer conversation. Truncation cuts the end, which is where the expert's turns are."""
    packing: bool = False
    """Join whole conversations into packs of up to --max-length tokens. Batch sizes then count packs."""

    batch_size: int = 16
    """Conversations per step, over all ranks."""
    epochs: int = 3
    """Passes over the data, each in a new order."""
    max_steps: int | None = None
    """Train for this many steps instead of --epochs."""
    lr: float = 5e-5
    """Peak learning rate."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """Shape after the warm-up. Cosine and linear end at 0."""
    warmup_ratio: float = 0.05
    """Share of the steps, rounded up, over which the rate rises from 0."""
    weight_decay: float = 0.01
    """AdamW's decay. Biases and norms are exempt."""
    adam_beta1: float = 0.9
    """Decay of Adam's mean gradient."""
    adam_beta2: float = 0.999
    """Decay of Adam's mean squared gradient."""
    adam_epsilon: float = 1e-8
    """Added to Adam's denominator."""
    max_grad_norm: float = 1.0
    """Clip the global gradient norm to this; inf for no clipping."""
    seed: int = 0
    """Seeds the data order, and dropout if the model has any."""

    micro_batch_size: int = 1
    """Conversations per forward on each rank. It changes speed and memory, not the loss."""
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

    eval_every: float | Literal["epoch"] = 0.2
    """A step count, a share of the run (below 1), epoch, or 0 for none. The last step is always evaluated."""
    eval_at_start: bool = False
    """Also evaluate before the first step."""
    eval_only: bool = False
    """Evaluate --model on --eval-data and stop."""
    dry_run: bool = False
    """Check the settings and the data, show an example and the step count, and load no weights."""

    output_dir: str = "runs/sft"
    """Folder for metrics, checkpoints and the final model."""
    s3_output: str | None = None
    """s3:// prefix that mirrors the output folder."""
    resume: bool = False
    """Continue from the newest complete checkpoint, local or on S3, or start afresh if there is none."""
    save_every: float | Literal["epoch"] = "epoch"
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
    wandb_project: str | None = None
    """Log to this W&B project. The key and host come from WANDB_API_KEY and WANDB_BASE_URL."""
    wandb_entity: str | None = None
    """W&B team or user."""
    wandb_name: str | None = None
    """W&B run name."""

    compile: bool = False
    """Compile each layer and the head: faster steps on a GPU, after a minute or so of compiling."""
    context_parallel: int = 1
    """Split each forward's tokens over this many ranks, for conversations too long for one GPU."""
    s3_timeout: float = 3600
    """Seconds for which a failed upload is tried again, while training goes on."""

    def __post_init__(self) -> None:
        counts = "max_length batch_size epochs max_steps micro_batch_size shard_size log_every context_parallel"
        require(self, f"{counts} adam_epsilon max_grad_norm collective_timeout", lambda x: x > 0, "above 0")
        require(self, "lr weight_decay seed keep_checkpoints", lambda x: 0 <= x < math.inf, "0 or more")
        require(self, "warmup_ratio", lambda x: 0 <= x <= 1, "from 0 to 1")
        require(self, "adam_beta1 adam_beta2", lambda x: 0 <= x < 1, "at least 0 and below 1")
        require(self, "eval_every save_every", is_interval, "a whole number of steps, a share below 1, or epoch")
        require(self, "s3_output", storage.is_s3, "an s3:// prefix")
        require(self, "s3_timeout", lambda x: x >= 0, "0 or more")
        require(self, "output_dir", lambda x: "://" not in x, "a local folder (--s3-output mirrors it)")
        if (self.eval_data if self.eval_only else self.data) is None:
            raise UserError("--eval-only needs --eval-data" if self.eval_only else "training needs --data")


# ---- The method: what is trained, what each token sees, and the loss ----


class Example(NamedTuple):
    """A conversation as the model gets it: the trunk, then any branches."""

    tokens: np.ndarray  # [T] above: a b c d E X Y
    lengths: np.ndarray  # [S] tokens in each segment: 5, 2
    shared: np.ndarray  # [S] trunk tokens that the segment continues from: 0, 2
    predict_from: np.ndarray  # [N] index of the output that predicts each trained token: 3, 1, 5
    labels: np.ndarray  # [N] the trained tokens: E X Y


Spans = list[tuple[int, int]]  # Trained characters of a text, as (start, end).


def texts_to_train(turns: list[tuple[str, str]]) -> list[tuple[str, Spans]]:
    """Cover every trained turn exactly once with as few texts as possible, the latest turn's first.

    A turn is the prompt that inference would give it and the reply that it must emit. If a later text starts with
    both, the turn is trained there. If not, the template has rewritten history, and the turn gets a text of its own.
    """
    texts: list[tuple[str, Spans]] = []
    for prompt, reply in reversed(turns):
        whole = prompt + reply
        for text, spans in texts:
            if text.startswith(whole):
                spans.append((len(prompt), len(whole)))
                break
        else:
            texts.append((whole, [(len(prompt), len(whole))]))
    return texts


def trained_positions(offsets: np.ndarray, spans: Spans) -> np.ndarray:  # [T, 2] characters of each token -> [N]
    """A token is trained if it overlaps a span, since a reply's first spaces can fuse with the header's newline."""
    trained = np.any([(offsets[:, 0] < end) & (offsets[:, 1] > start) for start, end in spans], axis=0)
    return np.flatnonzero(trained[1:]) + 1  # Nothing predicts a sequence's first token.


def trunk_and_branches(sequences: Iterable[tuple[np.ndarray, np.ndarray]]) -> Example | None:
    """Merge (tokens, trained positions) pairs. The first is the trunk; the others add only what follows their fork."""
    parts: list[Example] = []
    for tokens, trained in sequences:
        shared = common_prefix(parts[0].tokens, tokens) if parts else 0
        branch, start = tokens[shared:].copy(), sum(len(part.tokens) for part in parts)
        index = np.concatenate([np.arange(shared), start + np.arange(len(branch))])  # Where each token ends up.
        parts.append(Example(branch, np.array([len(branch)]), np.array([shared]), index[trained - 1], tokens[trained]))
    return Example(*map(np.concatenate, zip(*parts, strict=True))) if parts else None


def common_prefix(first: np.ndarray | str, second: np.ndarray | str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def attention_rule(trunk: Tensor, fork: Tensor, start: Tensor, positions: Tensor, window: int | None) -> Callable:
    """Token q sees its trunk up to the fork, and its own segment up to itself.

    For each token, [T]: the index at which its `trunk` begins, at which it leaves that trunk (`fork`; on the trunk
    itself, equal to `trunk`), and at which its segment starts. Several conversations can so share one forward.
    """

    def sees(batch: Any, head: Any, q: Tensor, k: Tensor) -> Tensor:
        visible = ((trunk[q] <= k) & (k < fork[q])) | ((start[q] <= k) & (k <= q))
        return visible if window is None else visible & (positions[q] - positions[k] < window)

    return sees


def loss_share(logprobs: Tensor, step_tokens: int) -> Tensor:  # [N] -> []
    """One forward's share of the step's loss. Shares add up to one mean over tokens, however the batch was split."""
    return -logprobs.sum() / step_tokens


def learning_rate(done: int, total: int, peak: float, warmup_ratio: float, schedule: str) -> float:
    """The rate for the update that follows `done` others."""
    warmup = math.ceil(warmup_ratio * total)
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / (total - warmup)
    return peak * {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}[schedule]


# ---- Data: any of the usual row shapes to messages, each trained or not ----

Message = dict[str, Any]

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "ipython": "tool"}
# The value of each flag that means "train this turn".
FLAGS = {"mask_input_ids": False, "masked": False, "weight": True, "train": True, "training": True, "loss": True}
UNSUPPORTED_FLAGS = ("train_detail", "training_detail", "loss_mask")


def as_function(value: Any, what: str) -> dict[str, Any]:
    """A tool or a call in OpenAI's wrapping, which templates expect."""
    wrapped = fields_of(value, what)
    wrapped = wrapped if "function" in wrapped else {"type": "function", "function": wrapped}
    function = fields_of(wrapped["function"], what)
    if not isinstance(function.get("name"), str):
        raise UserError(f"{what} has no name")
    return wrapped | {"function": function}


def read_message(raw: Any) -> Message:
    message = fields_of(raw, "a message")
    message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}  # ShareGPT
    role, content = message.get("role"), message.get("content", "")
    if not isinstance(role, str) or role not in ROLES:
        raise UserError(f"unknown role {role!r}; the known ones are {', '.join(ROLES)}")
    for alias in message.keys() & {"reasoning", "thinking"}:
        message.setdefault("reasoning_content", message[alias])
    if not message.keys() & {"content", "tool_calls", "function_call", "reasoning_content"}:
        raise UserError(f"it has no content, only {list(message)}")
    calls = message.pop("tool_calls", None) or message.pop("function_call", [])
    if role == "function_call":  # ShareGPT keeps the calls in the text.
        calls, content = content, ""
    calls = parsed(calls, object, "the tool calls")
    for call in calls if isinstance(calls, list) else [calls]:
        function = (call := as_function(call, "a tool call"))["function"]
        # As a dict: some templates would escape a string a second time.
        function["arguments"] = parsed(function.get("arguments") or {}, dict, "a tool call's arguments")
        message.setdefault("tool_calls", []).append(call)
    parts = content if isinstance(content, list) else [content]
    return message | {"role": ROLES[role], "content": "".join(map(text_of, parts))}


def text_of(part: Any) -> str:
    if isinstance(part, dict) and part.get("type", "text") == "text":
        if any(part.get(flag) is not None for flag in FLAGS):
            raise UserError("loss flags on parts of a message are not supported; flag the whole message")
        part = fields_of(part, "a part").get("text", part.get("content"))
    if not isinstance(part, str):
        raise UserError(f"content must be text, not {part!r:.80}")
    return part


def is_trained(message: Message, flags: dict[str, bool], trainable: bool) -> bool:
    """What the message's flags say. Anything doubtful is an error: a flag read wrongly would undo the method."""
    votes = {}
    if flags and (unsupported := (message.keys() & UNSUPPORTED_FLAGS) - flags.keys()):
        raise UserError(f"{min(unsupported)} is not supported; flag whole turns, with mask_input_ids for one")
    for name in sorted(flags.keys() & message.keys()):
        if message[name] not in (0, 1):  # Not truthiness: the string "false" is true.
            raise UserError(f"{name} must be true, false, 0 or 1, not {message[name]!r}")
        votes[name] = message[name] == flags[name]
    if len(set(votes.values())) > 1:
        raise UserError(f"its flags disagree: {', '.join(f'{name}={message[name]}' for name in votes)}")
    if any(votes.values()) and not trainable:
        raise UserError(f"{min(votes)} marks it as trained, but only assistant turns outside `prompt` can be")
    return trainable and all(votes.values())


def read_conversation(row: dict[str, Any], flags: dict[str, bool]) -> tuple[list[Message], list[int]]:
    """The row's messages, and the indices of the trained ones."""
    columns: list[str] = [name for name in ("messages", "conversations") if name in row]
    if not columns and "prompt" in row:
        columns = ["prompt", *(name for name in ("completion", "response") if name in row)]
    if len(columns) != (2 if "prompt" in columns else 1):
        raise UserError(f"expected one of messages, conversations, or prompt with completion; found {list(row)}")
    messages: list[Message] = []
    trained = []
    for column in columns:
        for number, raw in enumerate(parsed(row[column], list, column), 1):
            try:
                message = read_message(raw)
                if is_trained(message, flags, trainable=message["role"] == "assistant" and column != "prompt"):
                    trained.append(len(messages))
            except UserError as error:
                raise UserError(f"message {number} of `{column}`: {error}") from error
            messages.append(message)
    if not row.get("system") or not messages:
        return messages, trained
    system = read_message({"role": "system", "content": row["system"]})
    if messages[0]["role"] != "system":
        return [system, *messages], [index + 1 for index in trained]
    if messages[0]["content"] != system["content"]:
        raise UserError("the `system` column and the system message differ")
    return messages, trained


# ---- Data: messages to tokens ----


class Encoder:
    """Turns a row into an `Example`. It compares whole renderings, and never searches for content or headers."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, args: Args) -> None:
        self.tokenizer, self.args = tokenizer, args
        self.own_flags = {name: trains for name, trains in ((args.train_flag, True), (args.mask_flag, False)) if name}
        self.flags = FLAGS | self.own_flags if args.loss_flags else {}
        self.special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def __call__(self, raw: Any, counts: Counter[str]) -> Example | None:
        row = fields_of(raw, "a row")
        if misplaced := [name for name in (*self.flags, *UNSUPPORTED_FLAGS) if self.flags and name in row]:
            raise UserError(f"{misplaced[0]} is not supported on a whole row; put a flag on each message")
        turns = self.plain_turn(row) or self.chat_turns(row, counts)
        counts.update({"rows": 1, "trained turns": len(turns)})
        tally = Counter[str]()
        example = trunk_and_branches(self.sequences(texts_to_train(turns), tally))
        if tally["trained tokens lost"] and self.args.overlong == "error":
            raise UserError(f"longer than --max-length {self.args.max_length}")
        if example is None or (tally["trained tokens lost"] and self.args.overlong == "drop"):
            lost = tally["trained tokens"] + tally["trained tokens lost"]
            counts.update({"dropped rows": 1, "trained tokens lost": lost})
            return None
        counts.update(tally, **{"truncated rows": int(tally["trained tokens lost"] > 0)})
        return example

    def sequences(self, texts: list[tuple[str, Spans]], tally: Counter[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each text's tokens and trained positions, cut after the last trained token that fits."""
        for text, spans in texts:
            check_text(text)
            # The template owns the BOS token.
            encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            trained = trained_positions(np.array(encoded["offset_mapping"]), spans)
            kept = trained[trained < self.args.max_length]
            tally.update({"trained tokens": len(kept), "trained tokens lost": len(trained) - len(kept)})
            if len(kept):
                tally["tokens if split"] += int(kept[-1]) + 1
                yield np.array(encoded["input_ids"][: kept[-1] + 1]), kept

    def plain_turn(self, row: dict[str, Any]) -> list[tuple[str, str]]:
        """A prompt and a completion that are plain strings get no template, only the tokenizer's BOS and EOS."""
        prompt, reply = row.get("prompt"), row.get("completion", row.get("response"))
        if not (isinstance(prompt, str) and isinstance(reply, str)) or "messages" in row or "conversations" in row:
            return []
        if re.match(r'\s*\[\s*\{.*"(role|from)"\s*:', prompt, re.DOTALL):  # Message lists, stored as JSON text.
            return []
        if unused := [name for name in ("system", "tools") if row.get(name)]:
            raise UserError(f"plain prompt and completion strings get no template, so `{unused[0]}` would be lost")
        bos = self.tokenizer.bos_token if self.tokenizer.bos_token_id in self.tokenizer("")["input_ids"] else ""
        eos = self.tokenizer.eos_token
        return [(bos + prompt.removeprefix(bos), reply.removesuffix(eos) + eos)]

    def chat_turns(self, row: dict[str, Any], counts: Counter[str]) -> list[tuple[str, str]]:
        """For each trained turn: the prompt that inference would give it, and its reply through the stop token."""
        messages, trained = read_conversation(row, self.flags)
        counts["templated rows"] += 1
        counts["masked turns"] += sum(message["role"] == "assistant" for message in messages) - len(trained)
        counts.update(
            f"masked by {name}" for m in messages for name, on in self.own_flags.items() if m.get(name) == (not on)
        )
        options = parsed(row.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs")
        if tools := parsed(row.get("tools") or row.get("functions") or [], list, "tools"):
            options = options | {"tools": [as_function(tool, "a tool") for tool in tools]}
        turns = []
        for index in trained:
            prompt = self.render(messages[:index], options, add_generation_prompt=True)
            whole = self.render(messages[: index + 1], options)
            if not whole.startswith(prompt):
                at = common_prefix(prompt, whole)
                raise UserError(
                    f"message {index + 1}: the template's prompt goes on with {prompt[at:]!r:.60} where the finished "
                    f"turn has {whole[at:]!r:.60}. Try --chat-template-kwargs or another --chat-template"
                )
            reply, (stop, after_stop) = whole[len(prompt) :], self.closing
            reply = reply.removesuffix(after_stop) if reply.endswith(stop + after_stop) else reply.rstrip()
            if not reply.endswith((stop, *self.special_tokens)):  # A tool call may have a stop token of its own.
                raise UserError(f"message {index + 1}: the template does not end this turn with a stop token")
            reasoning = str(messages[index].get("reasoning_content", "")).strip()
            counts["turns without their reasoning"] += reasoning not in reply
            turns.append((prompt, reply))
        if trained:
            self.check_nothing_dropped(messages[: trained[-1] + 1], options)
        return turns

    def render(self, messages: list[Message], options: dict[str, Any], add_generation_prompt: bool = False) -> str:
        if not messages:
            raise UserError("the first message is a trained turn, with no prompt before it")
        options = self.args.chat_template_kwargs | options | {"add_generation_prompt": add_generation_prompt}
        options["strftime_now"] = date(2025, 1, 1).strftime  # Or the tokens would change overnight, under a resume.
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"the chat template failed (--chat-template FILE replaces it): {error}") from error

    @functools.cached_property
    def closing(self) -> tuple[str, str]:
        """The stop token that ends a reply, and the untrained text that the template puts after it."""
        probe = self.render([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "PROBE"}], {})
        tail = probe.partition("PROBE")[2]
        known = [(tail.index(token), token) for token in self.special_tokens if token in tail]
        marker = re.search(r"<[^<>\s]+>|\[[^\[\]\s]+\]", tail)  # For a template that was made for another tokenizer.
        if not (stop := min(known)[1] if known else marker and marker[0]):
            raise UserError("the chat template puts no stop token after a reply; give one with --chat-template")
        if not known:
            warn(f"replies end with {stop}, which is not a special token: the model will not stop there when served")
        return stop, tail.partition(stop)[2]

    def add_stop_tokens(self, generation: GenerationConfig, counts: Counter[str]) -> None:
        """Let the export stop where it was taught to. A base model would run on past the end of its turn."""
        taught = {self.tokenizer.eos_token, self.closing[0] if counts["templated rows"] else None}
        ids = [self.tokenizer.convert_tokens_to_ids(token) for token in self.special_tokens if token in taught]
        known = [] if generation.eos_token_id is None else np.ravel(generation.eos_token_id).tolist()
        generation.eos_token_id = list(dict.fromkeys(known + ids))

    def check_nothing_dropped(self, messages: list[Message], options: dict[str, Any]) -> None:
        """Templates skip what they do not know without a word. Render a tag in place of each thing and look for it."""
        tags: dict[str, str] = {}

        def tag(what: str) -> str:
            return tags.setdefault(what, f"tag{len(tags)}tag")

        def renamed(functions: list[dict[str, Any]], what: str) -> list[dict[str, Any]]:
            names = (tag(f"{what} {f['function']['name']!r}") for f in functions)
            return [f | {"function": f["function"] | {"name": name}} for f, name in zip(functions, names, strict=True)]

        tagged = [dict(message) for message in messages]
        for number, message in enumerate(tagged, 1):
            if message["content"].strip():
                message["content"] = tag(f"the text of message {number} ({message['role']})")
            if "tool_calls" in message:
                message["tool_calls"] = renamed(message["tool_calls"], f"message {number}'s call of")
        tools = {"tools": renamed(options["tools"], "the tool")} if "tools" in options else {}
        text = self.render(tagged, options | tools)
        if dropped := [what for what, its_tag in tags.items() if its_tag not in text]:
            raise UserError(f"the chat template drops {dropped[0]}; give one that keeps it with --chat-template")


class Conversations:
    """A tokenised data set. Batch sizes count its `packs`, which hold one conversation each unless --packing is on."""

    def __init__(self, encoder: Encoder, context: int, held_out: bool) -> None:
        args = encoder.args
        source, split = (args.eval_data, args.eval_split) if held_out else (args.data, args.data_split)
        self.table = Table(read_rows(str(source), split, held_out), encoder)
        counts = self.table.counts
        names = "rows", "dropped rows", "truncated rows", "trained turns", "masked turns", "trained tokens"
        say(f"{source}: " + ", ".join(f"{counts[name]:,} {name}" for name in (*names, "trained tokens lost")))
        if len(self.table) == 0:
            raise UserError(f"{source}: no row has a trained token within --max-length {args.max_length}")
        if unused := [name for name in encoder.own_flags if not (held_out or counts[f"masked by {name}"])]:
            raise UserError(f"{source}: the flag {unused[0]!r} masks no turn. Turns that lack it are trained")
        self.lengths, *_, self.trained = self.table.sizes.T  # Of `tokens` and `labels`, for each conversation.
        self.packs = best_fit(self.lengths, args.max_length) if args.packing else [[i] for i in range(len(self.table))]

        tokens, if_split = self.lengths.sum(), counts["tokens if split"]
        say(f"{source}: {tokens:,} tokens to compute; separate sequences would take {if_split / tokens:.1f} times that")
        if lost := counts["trained tokens lost"]:
            warn(f"--max-length loses {lost / (lost + counts['trained tokens']):.1%} of the trained tokens of {source}")
        if (longest := min(self.lengths.max(), args.max_length)) > context:
            warn(f"{source} has a conversation of {longest:,} tokens, and the model's context is {context:,}")
        if unreasoned := counts["turns without their reasoning"]:
            warn(f"the chat template leaves out the reasoning_content of {unreasoned:,} trained turns of {source}")
        if args.loss_flags and not held_out and not counts["masked turns"]:
            warn(f"no assistant turn of {source} is masked; if some should be, see --train-flag and --mask-flag")

    def batch(self, done: int, args: Args) -> list[list[int]]:
        """The packs for the step that follows `done` others. They depend on nothing else: a resume needs no state."""
        epoch, place = divmod(done, math.ceil(len(self.packs) / args.batch_size))
        order = shuffled(len(self.packs), args.seed, epoch)
        return [self.packs[index] for index in order[place * args.batch_size :][: args.batch_size]]

    def trained_tokens(self, batch: list[list[int]]) -> int:
        return sum(int(self.trained[pack].sum()) for pack in batch)

    def micro_batches(self, batch: list[list[int]], size: int, team: int = 1) -> Iterator[tuple[list[Example], bool]]:
        """This rank's part of a batch, and whether each piece is the last. All ranks get as many, or FSDP hangs.

        Under context parallelism, a `team` of neighbouring ranks gets the same part.
        """
        by_length = sorted(batch, key=lambda pack: -self.lengths[pack].sum())  # So that the ranks finish together.
        teams = dist.get_world_size() // team
        mine, most = by_length[dist.get_rank() // team :: teams], math.ceil(len(batch) / teams)
        for first in range(0, most, size):
            examples = [Example(*self.table[index]) for pack in mine[first : first + size] for index in pack]
            yield examples or [FILLER], first + size >= most


FILLER = Example(*(np.array(values, np.int32) for values in ([0], [1], [0], [], [])))  # One token, nothing trained.


@functools.lru_cache(maxsize=1)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)  # The generator that numpy promises not to change.


def best_fit(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Each conversation, longest first, joins the fullest pack that has room for it."""
    packs: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free tokens, pack), sorted
    for index in np.argsort(-lengths, kind="stable").tolist():
        fit = bisect.bisect_left(room, (lengths[index], 0))
        free, pack = room.pop(fit) if fit < len(room) else (capacity, len(packs))
        if pack == len(packs):
            packs.append([])
        packs[pack].append(index)
        bisect.insort(room, (free - int(lengths[index]), pack))
    return packs


def show(example: Example, tokenizer: PreTrainedTokenizerBase, in_full: bool) -> None:
    """Print each segment, with its trained tokens between ⟦ and ⟧."""
    starts = example.lengths.cumsum() - example.lengths
    trained = set(zip(example.predict_from.tolist(), example.labels.tolist(), strict=True))
    for start, length, shared in zip(starts, example.lengths, example.shared, strict=True):
        previous = [shared - 1, *range(start, start + length - 1)]
        pairs = zip(previous, example.tokens[start : start + length].tolist(), strict=False)
        runs = itertools.groupby(pairs, key=trained.__contains__)
        texts = ((marked, tokenizer.decode([token for _, token in run])) for marked, run in runs)
        text = "".join(f"⟦{text}⟧" if marked else str(text) for marked, text in texts)
        say(f"--- branch from token {shared} ---" if start else "--- the first conversation, ⟦trained⟧ ---")
        say(text if in_full or len(text) < 2000 else f"[--dry-run shows what comes before] {text[-2000:]}")
        if not in_full:
            return


# ---- Model: attention over trunks and branches, and the head ----

# Families for which this file's attention and head give transformers' own log-probs. Recurrent layers, attention
# sinks and attention soft-caps would not. To add a family, name it here and run the tests.
MODEL_TYPES = "cohere cohere2 gemma gemma3_text granite llama mistral olmo2 olmo3 phi3 qwen2 qwen3 smollm3"
QUERY_CHUNK = 512  # Queries per explicit mask.
HEAD_CHUNK = 1024  # Positions per slice of logits. All 32,768 x 152,064 would take 20 GB.


class Layout:
    """Examples end to end in one unpadded sequence, with the few integers per token that `attention_rule` reads."""

    def __init__(self, examples: list[Example], device: torch.device, team: dist.ProcessGroup | None = None) -> None:
        self.team = team  # The ranks that share this forward, under context parallelism.
        self.segments: list[tuple[int, int, int, int]] = []  # (trunk, fork, start, end)
        predict_from, start = [], 0
        for example in examples:
            trunk = start
            predict_from.append(trunk + example.predict_from)
            for length, shared in zip(example.lengths.tolist(), example.shared.tolist(), strict=True):
                self.segments.append((trunk, trunk + shared, start, start + length))
                start += length

        def joined(arrays: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(device, torch.long)

        self.tokens, self.labels = joined([e.tokens for e in examples]), joined([e.labels for e in examples])
        self.predict_from = joined(predict_from)
        lengths = joined([e.lengths for e in examples])
        self.trunk, self.fork, self.start, _ = lengths.new_tensor(self.segments).repeat_interleave(lengths, dim=0).T
        self.positions = torch.arange(len(self.tokens), device=device) - self.start + self.fork - self.trunk
        self.block_masks: dict[int | None, BlockMask] = {}  # By window; the layers share them.

    def own_part(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """This rank's stretch of the tokens and positions, and the `predict_from` and labels that fall within it."""
        if self.team is None:
            return self.tokens, self.positions, self.predict_from, self.labels
        size = math.ceil(len(self.tokens) / self.team.size())
        first, is_own = self.team.rank() * size, self.predict_from // size == self.team.rank()
        tokens, positions = (F.pad(row, (0, first + size))[first:][:size] for row in (self.tokens, self.positions))
        return tokens, positions, self.predict_from[is_own] - first, self.labels[is_own]


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:  # [1, H, T, D] -> [1, T, H, D]
    """Stands in for the model's attention. In a team, each rank attends over all the tokens with some of the heads."""
    if layout.team is None:
        return attend(query, key, value, layout, options).transpose(1, 2), None
    ranks, length, heads = layout.team.size(), len(layout.tokens), key.size(1)
    key, value = (tensor.repeat_interleave(math.lcm(heads, ranks) // heads, dim=1) for tensor in (key, value))
    queries, keys, values = (trade(tensor, 1, 2, layout.team)[:, :, :length] for tensor in (query, key, value))
    output = F.pad(attend(queries, keys, values, layout, options), (0, 0, 0, -length % ranks))
    return trade(output, 2, 1, layout.team).transpose(1, 2), None


def trade(tensor: Tensor, give: int, get: int, team: dist.ProcessGroup) -> Tensor:
    """All-to-all: deal the dimension `give` out among the team, and get the whole of the dimension `get` in return."""
    from torch.distributed._functional_collectives import all_to_all_single_autograd

    pieces = torch.stack(tensor.chunk(team.size(), give)).contiguous()
    return torch.cat(all_to_all_single_autograd(pieces, None, None, team).unbind(), get)


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, options: dict[str, Any]) -> Tensor:
    """No path builds a T x T mask."""
    window, scale, dropout = options.get("sliding_window"), options["scaling"], options["dropout"]
    window = window if window and window < len(layout.tokens) else None
    # SDPA's best kernel takes one plain causal sequence at a time, which pays if there is one or they are long.
    is_plain = window is None and all(fork == trunk for trunk, fork, _, _ in layout.segments)
    suits_flash = is_plain and len(layout.segments) <= 1 + query.size(2) // 2048 and query.dtype != torch.float32
    if query.is_cuda and not suits_flash and not dropout:
        return attend_in_blocks(query, key, value, layout, window, scale)
    return attend_in_slices(query, key, value, layout, window, scale, dropout)


def attend_in_slices(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None, scale: float, dropout: float
) -> Tensor:
    sdpa = functools.partial(F.scaled_dot_product_attention, scale=scale, dropout_p=dropout, enable_gqa=True)
    sees = attention_rule(layout.trunk, layout.fork, layout.start, layout.positions, window)

    def masked(queries: Tensor, trunk: int, fork: int, start: int, first: int) -> Tensor:
        last = first + queries.size(2)
        q, k = torch.arange(first, last), torch.cat([torch.arange(trunk, fork), torch.arange(start, last)])
        q, k = q.to(key.device), k.to(key.device)
        return sdpa(queries, key[:, :, k], value[:, :, k], attn_mask=sees(None, None, q[:, None], k))

    outputs, lengths = [], [end - start for _, _, start, end in layout.segments]
    pieces = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
    for (trunk, fork, start, end), queries, keys, values in zip(layout.segments, *pieces, strict=True):
        if fork == trunk and window is None:
            outputs.append(sdpa(queries, keys, values, is_causal=True))
            continue
        for first, chunk in zip(range(start, end, QUERY_CHUNK), queries.split(QUERY_CHUNK, dim=2), strict=False):
            # Recomputed for the backward pass: otherwise every branch would keep a copy of the trunk's keys.
            outputs.append(checkpoint(masked, chunk, trunk, fork, start, first, use_reentrant=False))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)  # As it is read next.


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None, scale: float
) -> Tensor:
    """FlexAttention, padded to a power of two so that few lengths are compiled. Padding sees nothing and is skipped."""
    length = query.size(2)
    size = max(128, 1 << (length - 1).bit_length())
    if window not in layout.block_masks:
        columns = layout.trunk, layout.fork, layout.start, layout.positions
        trunk, fork, start, positions = (F.pad(c, (0, size - length), value=size).contiguous() for c in columns)
        sees = attention_rule(trunk, fork, start, positions, window)
        layout.block_masks[window] = compiled(create_block_mask)(sees, None, None, size, size, query.device)
    padded = (F.pad(tensor, (0, 0, 0, size - length)).contiguous() for tensor in (query, key, value))
    output = compiled(flex_attention)(*padded, block_mask=layout.block_masks[window], scale=scale, enable_gqa=True)
    return output[:, :, :length]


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

    def forward(self, layout: Layout) -> Tensor:  # -> [N] log-probs of the trained tokens
        tokens, positions, predict_from, labels = layout.own_part()
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        hidden = self.lm.model(**inputs, layout=layout, use_cache=False).last_hidden_state[0]  # [T, width]
        logprobs = chunked_logprobs(self.lm, hidden[predict_from], labels[:, None])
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


# ---- Training and evaluation ----


def team_of(args: Args, device: torch.device) -> dist.ProcessGroup | None:
    size = args.context_parallel
    return device_mesh(device.type, size, args.collective_timeout).get_group("shard") if size > 1 else None


def train_step(
    policy: Any,
    optimizer: torch.optim.Optimizer,
    data: Conversations,
    batch: list[list[int]],
    args: Args,
    device: torch.device,
) -> dict[str, float]:
    """One update from one global batch."""
    began, step_tokens = time.perf_counter(), data.trained_tokens(batch)
    totals = torch.zeros(3, dtype=torch.float64, device=device)  # Loss, tokens computed, FLOPs.
    for examples, is_last in data.micro_batches(batch, args.micro_batch_size, args.context_parallel):
        policy.set_requires_all_reduce(is_last)  # HSDP's replicas need to talk only once a step.
        layout = Layout(examples, device, team_of(args, device))
        loss = loss_share(policy(layout), step_tokens)
        (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, and the shares must add.
        totals[0] += loss.detach()
        totals[1] += len(layout.tokens)
        totals[2] += model_flops(policy.lm.config, layout)
    dist.all_reduce(totals)
    outcome = update(optimizer, args.max_grad_norm, policy.parameters())
    totals[1:] /= args.context_parallel  # A team's ranks have each counted the whole forward.
    mean_loss, computed, flops = totals.tolist()
    metrics = {"loss": mean_loss, **outcome, "lr": optimizer.param_groups[0]["lr"], "tokens": step_tokens}
    costs = performance(began, int(computed), device, flops)
    return {f"train/{name}": value for name, value in metrics.items()} | costs


def model_flops(config: Any, layout: Layout) -> int:
    """Of one forward and backward pass: 6 per multiplication, and nothing for what is masked or recomputed."""
    width, heads = config.hidden_size, config.num_attention_heads
    size = getattr(config, "head_dim", None) or width // heads
    weights = width * (2 * size * (heads + config.num_key_value_heads) + 3 * config.intermediate_size)  # In a layer.
    pairs = sum(
        (end - start) * (2 * (fork - trunk) + end - start + 1) // 2 for trunk, fork, start, end in layout.segments
    )
    layer = len(layout.tokens) * weights + pairs * 2 * heads * size  # Sliding windows are counted as if they were full.
    return 6 * (config.num_hidden_layers * layer + len(layout.labels) * width * config.vocab_size)


@torch.no_grad()
def evaluate(policy: Any, data: Conversations, args: Args, device: torch.device) -> dict[str, float]:
    """One sum over one count, like the training loss."""
    policy.eval()
    tokens, loss = data.trained_tokens(data.packs), torch.zeros((), dtype=torch.float64, device=device)
    for examples, _ in data.micro_batches(data.packs, args.micro_batch_size, args.context_parallel):
        loss += loss_share(policy(Layout(examples, device, team_of(args, device))), tokens)
    dist.all_reduce(loss)
    policy.reshard()  # With no backward pass to do it, the root's weights would stay gathered.
    policy.train()
    return {"eval/loss": loss.item(), "eval/tokens": tokens}


def main(args: Args) -> None:
    device = init_distributed(args.collective_timeout)
    store = None if args.dry_run else RunStore(args)

    # Whatever is wrong with the data is found before the weights are even downloaded.
    folder = storage.fetch_model(args.model, weights=False)
    context, heads = (config := load_config(folder)).max_position_embeddings, config.num_attention_heads
    if heads % args.context_parallel or (store and dist.get_world_size() % args.context_parallel):
        raise UserError(f"--context-parallel must divide the model's {heads} heads and the number of ranks")
    encoder = Encoder(pretrained.load_tokenizer(folder, args.chat_template), args)
    held_out = Conversations(encoder, context, held_out=True) if args.eval_data else None
    data = held_out if held_out and args.eval_only else Conversations(encoder, context, held_out=False)
    show(Example(*data.table[0]), encoder.tokenizer, in_full=args.dry_run)

    steps_per_epoch = math.ceil(len(data.packs) / args.batch_size)
    total = 0 if args.eval_only else args.max_steps or args.epochs * steps_per_epoch
    say(f"{total} steps, {steps_per_epoch} to an epoch" + ("" if held_out else "; no --eval-data, so no evaluation"))
    if store is None:
        return

    folder = storage.fetch_model(args.model)
    policy = load_sharded(folder, Policy, args, device).train()
    encoder.add_stop_tokens(policy.lm.generation_config, data.table.counts)
    optimizer = make_optimizer(policy, args)
    identity = {"model": pretrained.fingerprint(folder), "data": data.table.fingerprint, "packs": len(data.packs)}
    identity |= {"batch_size": args.batch_size, "seed": args.seed}
    store.inputs["the held-out data"] = held_out and held_out.table.fingerprint
    resumed = store.resume(policy, optimizer, identity, total) if args.resume else None
    logger = Logger(args, total, resumed)
    evaluations = due_steps(args.eval_every, args.eval_at_start, steps_per_epoch, total)
    saves = set() if args.eval_only else due_steps(args.save_every, args.save_at_start, steps_per_epoch, total)

    for step in range(0 if resumed is None else resumed + 1, total + 1):
        if store.is_asked_to_stop():
            store.stop(step - 1, policy, optimizer, identity)
        metrics = {}
        if step > 0:  # Step 0 trains nothing: it is the model as it came.
            torch.manual_seed(hash((args.seed, step, dist.get_rank())))  # So that there is no random state to save.
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step - 1, total, args.lr, args.warmup_ratio, args.lr_schedule)
            metrics = train_step(policy, optimizer, data, data.batch(step - 1, args), args, device)
            metrics["train/epoch"] = step / steps_per_epoch
        if held_out and step in evaluations:
            metrics |= evaluate(policy, held_out, args, device)
        if metrics:
            logger.log(step, metrics)
        if step in saves and args.export_every_save:
            store.export(policy.lm, encoder.tokenizer, compute_dtype(args, device), f"exports/step-{step}")
        if step in saves and args.save_optimizer:
            store.save(step, policy, optimizer, identity)

    if args.export and not args.eval_only:
        store.export(policy.lm, encoder.tokenizer, compute_dtype(args, device))
    logger.close()
    store.close()


if __name__ == "__main__":
    launch(main, Args)
