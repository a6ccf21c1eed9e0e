"""Compare the demo's held-out feature loss with that of its control.

python configs/demo/rloo_ebm_report.py runs/demo-rloo-ebm
"""

import json
import math
import sys
from pathlib import Path


def main(folder: Path) -> None:
    for name, title in {"ebft": "Feature matching", "shuffled": "Control, with shuffled rewards"}.items():
        metrics = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
        rows = [row for row in metrics if "eval/feature_loss" in row]
        print(f"\n{title}\n  step  held-out feature loss  cross-entropy")
        for row in rows:
            loss = f"{row['eval/feature_loss']:.4f} ± {row['eval/feature_loss_error']:.4f}"
            print(f"  {row['step']:>4}  {loss:<21}  {row['eval/ce']:.3f}")
        change = rows[-1]["eval/feature_loss"] - rows[0]["eval/feature_loss"]
        error = math.hypot(rows[-1]["eval/feature_loss_error"], rows[0]["eval/feature_loss_error"])
        print(f"  change {change:+.4f}, or {change / error:+.1f} standard errors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
