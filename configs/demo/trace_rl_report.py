"""Compare the demo's held-out accuracy with that of its control, and show one trace.

python configs/demo/trace_rl_report.py runs/demo-trace-rl
"""

import json
import sys
from pathlib import Path


def main(folder: Path) -> None:
    for name, title in {"trace": "TraceRL", "shuffled": "Control, with shuffled rewards"}.items():
        print(f"\n{title}\n  step  sampled  greedy  tokens per step")
        for row in map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines()):
            if sampled := row.get("eval/dynamic_top0/tokens_per_step"):
                accuracies = f"{row['eval/dynamic_top0/accuracy']:7.3f} {row['eval/static_top1/accuracy']:7.3f}"
                print(f"  {row['step']:>4}  {accuracies}  {sampled:.2f}")

    samples = map(json.loads, (folder / "trace/samples.jsonl").read_text().splitlines())
    *_, last = (sample for sample in samples if sample["split"] == "eval/dynamic_top0")
    print("\nA held-out task, step by step")
    for step in range(1, max(last["reveal_steps"]) + 1):
        symbols = zip(last["text"] + ".", last["reveal_steps"], strict=False)
        print(f"  {last['prompt']}" + "".join(symbol if at <= step else "_" for symbol, at in symbols))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
