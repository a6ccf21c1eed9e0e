"""Check each script's CUDA paths against fp32 on the CPU, then measure its speed. It needs no network.

    python benchmarks/gpu_check.py [NAME ...]

Without a GPU, the same code runs on the CPU at toy size. Each part is a process of its own, named on the command line.
"""

import functools
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from inputs import conversations, examples, save_model, save_tasks
from processes import read_lines, run_on_ranks
from torch import Tensor
from transformers import AutoModelForCausalLM

import agent_rl
import rloo_ebm
import sft
import trace_rl
from common import pretrained

ON_GPU, CPU = torch.cuda.is_available(), torch.device("cpu")
REHEARSAL = "--rehearse"  # A timing with two layers: it fills the compiler's cache while the checks run.
# Settings, and the relative error allowed in the log-probs and in the gradient.
VARIANTS: dict[str, tuple[dict[str, Any], float]] = {
    "fp32": ({"precision": "fp32"}, 1e-4),
    "bf16": ({"precision": "bf16"}, 5e-2),
    "bf16, offloaded, recomputed": ({"precision": "bf16", "cpu_offload": True, "activation_checkpointing": True}, 5e-2),
    "bf16, compiled, recomputed": ({"precision": "bf16", "compile": True, "activation_checkpointing": True}, 5e-2),
}


# ---- Agreement ----


def expect_close(what: str, ours: Tensor, reference: Tensor, tolerance: float) -> None:
    error = float((ours.detach().cpu().double() - reference.detach()).norm() / reference.detach().norm())
    report(what, error, tolerance)


def report(what: str, error: float, tolerance: float) -> None:
    print(f"| {what} | {error:.1e} | {tolerance:.0e} |", flush=True)
    if not error <= tolerance:
        sys.exit(f"{what}: too far from the reference")


def compare(script: Any, folder: Path, score: Callable[[Any, torch.device], Tensor]) -> None:
    """`score` under FSDP on the device, against the same on a plain fp32 model on the CPU."""
    plain = script.Policy(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    expected, device = score(plain, CPU), script.init_distributed(600)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (expected @ weights).backward()
    for name, (settings, tolerance) in VARIANTS.items():
        policy = script.load_sharded(folder, script.Policy, script.Args("", data="unread", **settings), device).train()
        logprobs = score(policy, device)
        (logprobs @ weights.to(device)).backward()
        gradient = torch.cat([pretrained.gathered(p.grad, torch.float32).flatten() for p in policy.parameters()])
        expect_close(f"{script.__name__}, {name}: log-probs", logprobs, expected, tolerance)
        reference = torch.cat([p.grad.flatten() for p in plain.parameters()])
        expect_close(f"{script.__name__}, {name}: gradient", gradient, reference, tolerance)


def run(script: Any, **settings: Any) -> list[dict[str, float]]:
    script.main(script.Args(**{key: str(v) if isinstance(v, Path) else v for key, v in settings.items()}))
    return read_lines(settings["output_dir"] / "metrics.jsonl")


def run_and_resume(script: Any, work: Path, **settings: Any) -> None:
    """A whole run with its evaluations, checkpoints and export. Then its second half again, from the checkpoint."""
    settings |= {"max_steps": 4, "save_every": 2, "lr": 1e-3, "log_every": 4, "eval_data": settings["data"]}
    for offload in (False, True):
        settings |= {"cpu_offload": offload, "output_dir": (folder := work / f"run-{offload}")}
        unbroken = run(script, **settings)
        (folder / "checkpoints/step-4/complete.json").unlink()
        resumed = run(script, **settings, resume=True)
        ours, theirs = (torch.tensor([row["train/grad_norm"] for row in rows[-2:]]) for rows in (resumed, unbroken))
        expect_close(f"{script.__name__}, resumed{', offloaded' * offload}: gradient norms", ours, theirs, 5e-2)


def check_sft(work: Path) -> None:
    windows = {
        "use_sliding_window": True,
        "sliding_window": 100,
        "layer_types": ["full_attention", "sliding_attention"],
    }
    folder, rng = save_model("toy", work / "model", initializer_range=0.05, **windows), np.random.default_rng(0)
    trunk, alone = rng.integers(256, size=300), rng.integers(256, size=90)
    branches = [(np.append(trunk[:fork], rng.integers(256, size=40)), fork + np.arange(40)) for fork in (50, 200)]
    branched: Any = sft.trunk_and_branches([(trunk, np.arange(250, 300)), *branches])
    plain: Any = sft.trunk_and_branches([(alone, np.arange(1, 90))])
    layouts = [[branched, plain], [plain]]  # FlexAttention, and SDPA's flash kernel.
    compare(sft, folder, lambda policy, device: torch.cat([policy(sft.Layout(part, device)) for part in layouts]))
    run_and_resume(sft, work, model=folder, data=conversations(work, [400] * 8), batch_size=4, micro_batch_size=2)


def check_rloo_ebm(work: Path) -> None:
    folder, rng = save_model("toy", work / "model", initializer_range=0.05), np.random.default_rng(0)
    args = rloo_ebm.Args("", data="unread", row_length=160, document_masking=True, precision="fp32")
    documents = np.arange(320).reshape(2, 160) // 70
    columns = torch.tensor(np.stack([rng.integers(256, size=(2, 160)), documents, documents * 0 + 1]))

    def rows(device: torch.device) -> rloo_ebm.Rows:
        return rloo_ebm.Rows(columns.to(device), [torch.Generator(device) for _ in range(2)], args)

    rollouts = torch.tensor(rng.integers(256, size=(2, len(rows(CPU).anchors), 4, 8)))

    def score(policy: Any, device: torch.device) -> Tensor:
        return torch.cat([part.flatten() for part in policy(rows(device), rollouts.to(device), 0.6, True)])

    compare(rloo_ebm, folder, score)
    lm, device = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), rloo_ebm.init_distributed(600)
    with torch.no_grad():
        expected, ours = (rloo_ebm.Policy(lm.to(d)).sample(rows(d), 0, 1) for d in (CPU, device))
    expect_close("rloo_ebm, fp32: greedy rollouts", ours, expected.double(), 0)
    critic = {"critic_head_lr": 1e-3, "critic_backbone_lr": 1e-4, "kl_weight": 0.1, "rff_features": 64}
    data = examples(work, 8, 160)
    run_and_resume(rloo_ebm, work, model=folder, data=data, row_length=160, batch_size=2, eval_rows=2, **critic)


def check_trace_rl(work: Path) -> None:
    folder, device = save_model("toy", work / "model", initializer_range=0.05), trace_rl.init_distributed(600)
    args = trace_rl.Args("", data="unread", max_new_tokens=40, max_active=2)
    model = trace_rl.describe(folder, pretrained.load_tokenizer(folder), args)
    responses = [trace_rl.Response(task, list(range(length))) for task, length in enumerate((13, 50, 3))]
    lm = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    trace_rl.sample(trace_rl.with_our_attention(lm.to(device)), responses, [[0], [1], [2]], model, args)
    traces = [trace_rl.lay_out(response, model, args, np.random.RandomState(0)) for response in responses]

    def score(policy: Any, device: torch.device) -> Tensor:
        return policy(trace_rl.Layout(traces, model.block_size, device))

    sampled = [
        response.logprobs[position - len(response.prompt)]
        for response, trace in zip(responses, traces, strict=True)
        for position in trace.positions[trace.scored]
    ]
    expected = score(trace_rl.Policy(lm.cpu()), CPU)
    expect_close("trace_rl, fp32: the sampler's log-probs", torch.tensor(sampled), expected, 1e-4)
    compare(trace_rl, folder, score)
    sizes = {"batch_size": 2, "group_size": 4, "update_size": 4, "max_new_tokens": 20, "eval_samples": 1}
    run_and_resume(with_arbitrary_rewards(trace_rl), work, model=folder, data=examples(work, 4, 20), **sizes)


def check_agent_rl(work: Path) -> None:
    folder, rng = save_model("toy", work / "model", initializer_range=0.05), np.random.default_rng(0)
    episodes = [agent_rl.Episode(0, "train", rng.integers(256, size=n), np.arange(1, n, 2)) for n in (300, 90)]
    compare(agent_rl, folder, lambda policy, device: policy(episodes, 0.7, device))

    # Whole runs in real sandboxes, each step on the weights that sampled it: under vLLM, with its sleep and its sync.
    for precision, tolerance in {"fp32": 1e-4, "bf16": 5e-2}.items():
        rows = run_on_ranks(agent_rl, 1, work / precision, model=folder, precision=precision, **terminal_tasks(work))
        gap = max(row["train/logprob_gap"] for row in rows)
        report(f"agent_rl, {precision}: the engine's log-probs after each update (absolute)", gap, tolerance)


def check_sharding(work: Path) -> None:
    """Collectives between ranks: FSDP's, HSDP's and context parallelism's, against one rank."""
    folder, data = save_model("toy", work / "model", initializer_range=0.05), conversations(work, [*range(200, 208)])
    settings = {"model": folder, "data": data, "batch_size": 4, "max_steps": 3, "lr": 1e-3, "precision": "fp32"}
    layouts = {1: settings, 4: settings | {"shard_size": 2, "context_parallel": 2}}
    with ThreadPoolExecutor(2 if ON_GPU else 1) as pool:
        runs = [pool.submit(run_on_ranks, sft, n, work / str(n), **layout) for n, layout in layouts.items()]
    expected, ours = (torch.tensor([row["train/grad_norm"] for row in rows.result()]) for rows in runs)
    expect_close("sft, fp32, 2 x 2 HSDP, context-parallel: gradient norms", ours, expected, 1e-4)


def check_engine_ranks(work: Path) -> None:
    settings = {"model": save_model("toy", work / "model", initializer_range=0.05), "precision": "fp32"}
    rows = run_on_ranks(agent_rl, 3, work / "run", engine_ranks=1, **settings, **terminal_tasks(work))
    gap = max(row["train/logprob_gap"] for row in rows)
    report("agent_rl, fp32, 2 trainers and 1 engine: the engine's log-probs (absolute)", gap, 1e-4)


def terminal_tasks(work: Path) -> dict[str, Any]:
    """Settings for three synchronous steps on tasks whose rewards are random."""
    tasks = save_tasks(work / "tasks", ["echo 0.$RANDOM > /logs/verifier/reward.txt"] * 4)
    settings = {"data": tasks, "batch_size": 2, "group_size": 3, "max_staleness": 0, "max_steps": 3}
    return settings | {"max_turns": 2, "max_new_tokens": 16, "max_length": 2048, "engine_memory_gib": 1, "lr": 1e-2}


def with_arbitrary_rewards(script: Any) -> Any:
    """A random model is never right, and a group of equal rewards would not be trained on."""
    grade = script.grade

    def spread(responses: list[Any], *rest: Any) -> None:
        grade(responses, *rest)
        for response in responses:
            response.reward = random.Random(str(response.tokens)).random()

    script.grade = spread
    return script


# ---- Speed ----


def measure(what: str, script: Any, work: Path, shape: str, steps: int, **settings: Any) -> None:
    """Medians over the steps after the first, which compiles."""
    shape, fewer = shape if ON_GPU else "toy", {"num_hidden_layers": 2} if REHEARSAL in sys.argv else {}
    settings |= {"model": save_model(shape, work / "model", **fewer), "output_dir": work / "run", "max_steps": steps}
    rows = [row for row in run(script, **settings, save_optimizer=False, export=False) if row["step"] > 1]
    forms = {"step_seconds": ".2f", "tokens_per_second": ",.0f", "mfu": ".1%", "peak_memory_gib": ".1f"}
    columns = [(form, [row[f"perf/{name}"] for row in rows if f"perf/{name}" in row]) for name, form in forms.items()]
    cells = [format(statistics.median(values), form) if values else "" for form, values in columns]
    print(f"| {what} | {shape} | {' | '.join(cells)} |", flush=True)


def time_sft(what: str, work: Path, uneven: bool = False, **settings: Any) -> None:
    lengths = [8192 - uneven * 101 * index if ON_GPU else 128 for index in range(48)]
    measure(what, sft, work, "Qwen2.5-1.5B", 3, data=conversations(work, lengths), batch_size=16, **settings)


def time_rloo_ebm(work: Path) -> None:
    sizes = {"row_length": 1024 if ON_GPU else 64, "batch_size": 4, "micro_batch_size": 2}
    measure("rloo_ebm", rloo_ebm, work, "Qwen2.5-1.5B", 4, data=examples(work, 200, 200), **sizes)


def time_trace_rl(work: Path) -> None:
    sizes = {"max_new_tokens": 128 if ON_GPU else 8, "batch_size": 8, "group_size": 16, "micro_batch_size": 8}
    measure("trace_rl", with_arbitrary_rewards(trace_rl), work, "Qwen3-1.7B", 3, data=examples(work, 8, 160), **sizes)


CHECKS: dict[str, Callable[[Path], None]] = {
    "sft": check_sft,
    "rloo_ebm": check_rloo_ebm,
    "trace_rl": check_trace_rl,
    "agent_rl": check_agent_rl,
    "sharding": check_sharding,
    "engine-ranks": check_engine_ranks,
}
TIMINGS: dict[str, Callable[[Path], None]] = {
    "time-sft": functools.partial(time_sft, "sft"),
    "time-sft-compiled": functools.partial(time_sft, "sft, compiled", compile=True, micro_batch_size=2),
    "time-sft-uneven": functools.partial(
        time_sft, "sft, compiled, uneven", uneven=True, compile=True, micro_batch_size=2
    ),
    "time-rloo_ebm": time_rloo_ebm,
    "time-trace_rl": time_trace_rl,
}


def in_a_process(*words: str) -> bool:
    command = [sys.executable, __file__, *words]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if REHEARSAL in words:
        return result.returncode == 0
    rows = [line for line in result.stdout.splitlines() if line.startswith("| ")]
    print("\n".join(rows) if result.returncode == 0 else f"{words[0]} FAILED:\n{result.stdout[-3000:]}", flush=True)
    return result.returncode == 0


def main(names: list[str]) -> None:
    if len(names) == 1 or REHEARSAL in names:
        with tempfile.TemporaryDirectory() as work:
            return (CHECKS | TIMINGS)[names[0]](Path(work))
    names = names or [*CHECKS, *TIMINGS]
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'No GPU: toy sizes on the CPU'}, torch {torch.__version__}")
    print("\n| Against fp32 on the CPU | Relative error | Allowed |\n|---|---|---|")
    with ThreadPoolExecutor(len(names) if ON_GPU else 1) as pool:  # Their time goes on compiling.
        for name in {*names} & {"time-sft-compiled", "time-rloo_ebm", "time-trace_rl"} if ON_GPU else []:
            pool.submit(in_a_process, name, REHEARSAL)
        passed = list(pool.map(in_a_process, [name for name in names if name not in TIMINGS]))
    print("\n| Run | Shape | Seconds a step | Tokens a second | MFU | Peak GiB |\n|---|---|---|---|---|---|")
    passed += [in_a_process(name) for name in names if name in TIMINGS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(sys.argv[1:])
