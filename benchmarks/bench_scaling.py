"""How each script's costs grow with the size of its data set, and with the length of a sequence."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import memory
import numpy as np
import torch
from bench_trace_rl import MASK, SIZE, made_up_response
from inputs import conversations, examples, save_model, save_tasks
from processes import run_on_ranks
from torch.distributed.fsdp import register_fsdp_forward_method
from turns import row

import agent_rl
import rloo_ebm
import sft
import trace_rl


def ten_times_the_data(work: Path) -> None:
    def tasks(count: int) -> Path:
        return save_tasks(work / f"tasks{count}", ["echo 0.$RANDOM > /logs/verifier/reward.txt"] * count)

    agent = {"group_size": 2, "max_turns": 1, "max_new_tokens": 8, "max_staleness": 0, "engine": "transformers"}
    jobs: dict[Any, tuple[int, Callable[[int], Path], dict[str, Any]]] = {
        sft: (2000, lambda count: conversations(work, [400] * count), {}),
        rloo_ebm: (2000, lambda count: examples(work, count, 400), {"row_length": 64}),
        trace_rl: (2000, lambda count: examples(work, count, 400), {"objective": "sft"}),
        agent_rl: (200, tasks, agent),
    }
    shared = {"model": save_model("toy", work / "model"), "batch_size": 2, "max_steps": 12, "save_every": 0}
    for script, (count, make_data, settings) in jobs.items():
        costs = []
        for size in (count, 10 * count):
            data, began = make_data(size), time.perf_counter()
            rows = run_on_ranks(script, 1, work / f"{script.__name__}{size}", data=data, **shared, **settings)
            steps = [step["perf/step_seconds"] for step in rows]
            outside_steps = time.perf_counter() - began - sum(steps)
            costs.append([outside_steps, statistics.median(steps), rows[-1]["perf/peak_memory_gib"]])
        start, step, peak = np.divide(costs[1], costs[0])
        what = f"{script.__name__}.py, {10 * count:,} rows against {count:,}: start-up time"
        row(what, [start], "10 at most", f"step time {step:.2f}, resident memory {peak:.2f}")


def ten_times_the_length(work: Path) -> None:
    folder, device = save_model("toy", work / "model"), sft.init_distributed(600)
    for script in (sft, rloo_ebm, trace_rl, agent_rl):
        short, long = (peak_of_a_pass(script, folder, length, device) for length in (512, 5120))
        row(f"{script.__name__}.py, 5,120 tokens against 512: activation memory", [long / short], "10, not 100")


def peak_of_a_pass(script: Any, folder: Path, length: int, device: torch.device) -> int:
    """With what makes the script's attention unusual: branches, rollouts, or the states of a trace."""
    rng, args = np.random.default_rng(0), script.Args(str(folder), data="unread")
    tokens, policy = rng.integers(256, size=length), script.load_sharded(folder, script.Policy, args, device)
    with contextlib.redirect_stdout(sys.stderr), memory.counting() as counted:
        if script is sft:
            turns = [(np.append(tokens[:fork], [256] * 16), fork + np.arange(16)) for fork in range(64, length, 64)]
            example: Any = sft.trunk_and_branches([(tokens, np.array([length - 1])), *turns])
            logprobs = policy(sft.Layout([example], device))
        elif script is rloo_ebm:
            args = rloo_ebm.Args("", data="unread", row_length=length)
            columns = torch.tensor(np.stack([tokens, tokens * 0, tokens * 0]))[:, None]
            rows = rloo_ebm.Rows(columns, [torch.Generator()], args)
            register_fsdp_forward_method(policy, "sample")
            logprobs = policy(rows, rloo_ebm.roll_out(policy, rows, 1, args), 1, True)[1]
        elif script is trace_rl:
            model = trace_rl.Diffusion(SIZE, SIZE, SIZE, MASK, 257, frozenset())
            trace = trace_rl.lay_out(
                made_up_response(8, length, length // 2, rng), model, args, np.random.RandomState()
            )
            logprobs = policy(trace_rl.Layout([trace], SIZE, device))
        else:
            logprobs = policy([agent_rl.Episode(0, "train", tokens, np.arange(1, length, 2))], 1, device)
        logprobs.sum().backward()
    return counted.peak
