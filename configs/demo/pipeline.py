"""The whole loop on the agent demo's tasks: imitation, expert corrections, SFT on them, and RL.

    python -m configs.demo.pipeline runs/demo-pipeline 0

The expert is a second tiny model, taught by a careful demonstrator and served on loopback by `transformers serve`.
"""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from configs.demo import make_agent_rl_inputs

TWO_RANKS = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m"


def run(module: str, **settings: object) -> None:
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    print(f"\n$ python -m {module} {shlex.join(flags)}", flush=True)
    if code := subprocess.run([sys.executable, "-m", *module.split(), *flags]).returncode:
        sys.exit(code)


@contextlib.contextmanager
def served(model: Path, log: Path) -> Iterator[str]:
    """The model's endpoint, for as long as the block runs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(model)]
    command += ["--host", host, "--port", str(port), "--device", "cpu"]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=variables) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, port)):
                    break
                time.sleep(0.2)
            else:
                sys.exit(f"the server, which needs transformers[serving], has ended:\n{log.read_text()[-2000:]}")
            yield f"http://{host}:{port}/v1"
        finally:
            server.kill()


def success(folder: Path) -> float:
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["eval/success"]


def main(folder: Path, seed: int) -> None:
    make_agent_rl_inputs.main(folder, seed)
    sft, agent = f"sft --config demo/agent_rl_warmup --seed {seed}", f"--config demo/agent_rl --seed {seed}"
    tasks = {"data": folder / "train", "eval_data": folder / "test", "prompt_template": folder / "prompt.txt"}
    imitator, expert, corrected = (folder / name / "model" for name in ("imitation", "expert", "corrected"))
    corrections = folder / "corrections.jsonl"

    run(sft, model=folder / "untrained", data=folder / "demonstrations.jsonl", output_dir=imitator.parent)
    run(sft, model=folder / "untrained", data=folder / "careful_demonstrations.jsonl", output_dir=expert.parent)
    with served(expert, folder / "server.log") as url:
        own = {"expert_url": url, "expert_model": expert, "expert_key_variable": "DEMO_KEY", "output": corrections}
        run(f"tools.corrections {agent} --student-turns 0 1 --episodes-per-task 2", model=imitator, **tasks, **own)
    finetune = f"{sft} --loss-flags --max-steps 8 --batch-size 12 --lr 1e-3"  # About one epoch.
    run(finetune, model=imitator, data=corrections, output_dir=corrected.parent)
    run(
        f"{TWO_RANKS} agent_rl {agent} --max-steps 24 --no-eval-at-start",
        model=corrected,
        **tasks,
        output_dir=folder / "rl",
    )

    stages = {"imitation": imitator, "SFT on the corrections": corrected, "RL": folder / "rl/model"}
    scores = {}
    for stage, model in (stages | {"(the expert)": expert}).items():
        evaluation = model.parent / "held-out"
        run(f"agent_rl {agent} --eval-only --engine-ranks 0", model=model, **tasks, output_dir=evaluation)
        scores[stage] = success(evaluation)
    print(f"\n{len(corrections.read_text().splitlines())} corrections were kept. Held-out success after")
    for stage, score in scores.items():
        print(f"  {stage:<24}{score:.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
