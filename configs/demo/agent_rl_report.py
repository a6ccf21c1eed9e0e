"""Compare the demo's held-out success with that of its control, and show one episode.

python configs/demo/agent_rl_report.py runs/demo-agent-rl
"""

import json
import sys
from pathlib import Path


def main(folder: Path) -> None:
    for name, title in {"rl": "Asynchronous RL", "shuffled": "Control, with shuffled rewards"}.items():
        print(f"\n{title}\n  step  held-out success")
        for row in map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines()):
            if "eval/success" in row:
                print(f"  {row['step']:>4}  {row['eval/success']:.3f}")

    last = json.loads((folder / "rl/samples.jsonl").read_text().splitlines()[-1])
    print(f"\nThe held-out task {last['task']}, with reward {last['reward']}")
    for message in last["messages"]:
        print(f"  {message['role']:>9} | " + message["content"].replace("\n", "\n" + " " * 12 + "| "))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
