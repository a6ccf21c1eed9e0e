"""A run's record: the terminal, metrics, samples, the settings and source it ran with, and W&B. Rank 0 writes it."""

import contextlib
import importlib.metadata
import inspect
import itertools
import json
import math
import os
import re
import resource
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from common import UserError, config, ranks, storage

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
FILE_ONLY = ("train/epoch", "perf/tokens_computed")  # Left off the terminal, to keep a step on one line.
# Dense bf16, from NVIDIA's data sheets. The first that matches the device's name counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


def say(text: str) -> None:
    """Print once, above the progress bar. Control characters are spelt out: agent data is full of terminal codes."""
    if ranks.rank() == 0:
        tqdm.write(CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text))
        sys.stdout.flush()


def warn(text: str) -> None:
    say(f"warning: {text}")


def performance(began: float, tokens_computed: int, device: torch.device, flops: float = 0) -> dict[str, float]:
    """The perf/* metrics of a step that started at `time.perf_counter() == began`. The counts are over all ranks."""
    peak_tflops = None
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        peak_bytes = torch.cuda.max_memory_allocated(device)
        name = torch.cuda.get_device_name(device)
        peak_tflops = next((peak for known, peak in PEAK_TFLOPS.items() if re.search(rf"\b{known}\b", name)), None)
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = time.perf_counter() - began
    metrics = {
        "perf/step_seconds": seconds,
        "perf/tokens_computed": tokens_computed,
        "perf/tokens_per_second": tokens_computed / seconds,
        "perf/peak_memory_gib": peak_bytes / 2**30,
    }
    if flops and peak_tflops:
        metrics["perf/mfu"] = flops / seconds / (peak_tflops * 1e12 * torch.distributed.get_world_size())
    return metrics


def fit_to_store(value: Any, secrets: dict[str, str]) -> Any:
    """With each secret's name in place of its value, and null for the numbers that JSON lacks."""
    if isinstance(value, dict):
        return {key: fit_to_store(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [fit_to_store(item, secrets) for item in value]
    for name, secret in secrets.items() if isinstance(value, str) else ():
        if len(secret) >= 8:  # Not "1" or "true".
            value = value.replace(secret, f"${{{name}}}")
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Logger:
    """Writes into `args.output_dir`, and reads `args.log_every` and `args.wandb_{project,entity,name}`.

    `resumed_step` is the step of the checkpoint that the run continues from. Later metrics are about to be computed
    again, so they are removed. Building a logger is collective.

    The values of the environment variables in `args.task_variables`, if it has any, are kept out of the samples.
    """

    def __init__(self, args: Any, total_steps: int, resumed_step: int | None = None) -> None:
        self._folder = Path(args.output_dir).expanduser()
        self._every, self._total_steps = args.log_every, total_steps
        self._wandb: Any = None
        self._secrets = {name: os.environ.get(name, "") for name in getattr(args, "task_variables", ())}
        ranks.once(storage.writing(self._folder)(lambda: self._start(args, resumed_step)))
        hidden = ranks.rank() != 0 or total_steps == 0 or not sys.stderr.isatty()
        self._bar = tqdm(total=total_steps, initial=resumed_step or 0, unit="step", disable=hidden)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Record one step. metrics.jsonl gets them all; the terminal and W&B every `log_every`-th, and evaluations."""
        if ranks.rank() != 0:
            return
        self._append("metrics.jsonl", step, [metrics])
        self._bar.update(step - self._bar.n)
        if step % self._every == 0 or step == self._total_steps or any(name.startswith("eval/") for name in metrics):
            shown = (f"{name} {_short(value)}" for name, value in metrics.items() if name not in FILE_ONLY)
            say(f"step {step}/{self._total_steps}  " + re.sub(r"train/|perf/", "", "  ".join(shown)))
            if self._wandb is not None:
                with self._tolerating_wandb():
                    self._wandb.log({"step": step, **metrics})

    def samples(self, step: int, records: list[dict[str, Any]]) -> None:
        """Append rank 0's records to samples.jsonl."""
        if ranks.rank() == 0:
            self._append("samples.jsonl", step, records)

    def close(self) -> None:
        self._bar.close()
        if self._wandb is not None:
            with self._tolerating_wandb():
                self._wandb.finish()

    def _append(self, name: str, step: int, records: list[dict[str, Any]]) -> None:
        rows = (fit_to_store({"step": step, **record}, self._secrets) for record in records)
        lines = (json.dumps(row, ensure_ascii=False) for row in rows)
        with storage.writing(path := self._folder / name), path.open("ab") as file:
            file.writelines(f"{line}\n".encode(errors="backslashreplace") for line in lines)

    @contextlib.contextmanager
    def _tolerating_wandb(self) -> Iterator[None]:
        """Its helper process rides out a network outage, but may itself be killed."""
        try:
            yield
        except Exception as error:
            self._wandb = None
            warn(f"W&B has failed, and the run goes on without it: {error!r}")

    def _start(self, args: Any, resumed_step: int | None) -> None:
        source = self._folder / "source"
        source.mkdir(parents=True, exist_ok=True)
        if args.wandb_project is not None:  # First: a missing key should not leave a folder that counts as a run.
            self._start_wandb(args, resumed_step)
        storage.write_whole(self._folder / "config.yaml", config.as_yaml(args).encode())
        script = Path(inspect.getfile(type(args))).resolve()
        if script.parent != source.resolve():
            shutil.copyfile(script, source / script.name)
        packages = sorted({f"{package.name}=={package.version}\n" for package in importlib.metadata.distributions()})
        (source / "packages.txt").write_text("".join(packages))
        (self._folder / "metrics.jsonl").touch()
        for log in (self._folder / "metrics.jsonl", self._folder / "samples.jsonl"):
            if log.exists():
                _keep_through(log, -1 if resumed_step is None else resumed_step)

    def _start_wandb(self, args: Any, resumed_step: int | None) -> None:
        import wandb

        id_file = self._folder / "wandb-id.txt"
        if resumed_step is None or not id_file.exists():
            storage.write_whole(id_file, uuid.uuid4().hex[:12].encode())
        options = {"project": args.wandb_project, "entity": args.wandb_entity, "name": args.wandb_name}
        options |= {"id": id_file.read_text(), "resume": "allow", "config": config.settings(args), "dir": self._folder}
        # Left alone, it would wait at the end for as long as the server is away.
        options["settings"] = wandb.Settings(finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", 120)))
        try:
            self._wandb = wandb.init(**options)
        except wandb.errors.CommError as error:
            warn(f"W&B cannot be reached, so it logs to {self._folder}/wandb for `wandb sync`: {error}")
            wandb.teardown()  # Its helper still holds the run's id.
            self._wandb = wandb.init(**options, mode="offline")
        except wandb.Error as error:
            raise UserError(f"W&B did not start: {error}") from error
        # Our own axis: W&B's step cannot go back, and after a resume ours does.
        self._wandb.define_metric("*", step_metric="step")


def _short(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.5g}"


def _keep_through(path: Path, step: int) -> None:
    """Cut a JSON-lines log after `step`, or where a kill left it unfinished or a power cut left zeros."""

    def is_kept(line: bytes) -> bool:
        try:
            return line.endswith(b"\n") and b"\0" not in line and (line.isspace() or json.loads(line)["step"] <= step)
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{path} has a line that is not this run's: {line!r:.80}") from error

    with path.open("r+b") as file:
        file.truncate(sum(map(len, itertools.takewhile(is_kept, file))))
