"""The worked changes in docs/your_own.md, applied to copies and run."""

import difflib
import itertools
import re
import sys

import numpy as np
import pytest
from helpers import ROOT, column, finish, flags, metrics, read_jsonl, write_jsonl
from jobs import tiny_run

CHANGES = dict(re.findall(r"```diff\n--- (\w+)\.py\n(.*?)```", (ROOT / "docs/your_own.md").read_text(), re.DOTALL))


def run_changed_copy(script, folder, **settings):
    source = (ROOT / f"{script}.py").read_text()
    assert CHANGES[script].count("\n") < 20
    for hunk in CHANGES[script].split("@@\n")[1:]:
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old.rstrip("\n")) == 1, old
        source = source.replace(old, new)
    (folder / "mine.py").write_text(source)
    settings = tiny_run(script, folder) | {"max_steps": 2, "output_dir": folder / "run"} | settings
    code, output = finish([sys.executable, "mine.py", *flags(**settings)], cwd=folder)
    assert code == 0, output
    assert min(column(metrics(folder / "run"), "train/grad_norm")) > 0
    assert (folder / "run/source/mine.py").read_text() == source
    return [sample for sample in read_jsonl(folder / "run/samples.jsonl") if sample["split"] == "train"]


def test_a_new_reward(tmp_path):
    answer = "the quick brown fox 0123456789"
    data = write_jsonl(tmp_path / "tasks.jsonl", [{"question": question, "answer": answer} for question in "ab"])
    samples = run_changed_copy("trace_rl", tmp_path, data=data)
    assert any(0 < sample["reward"] < 1 for sample in samples)
    assert all(s["reward"] == difflib.SequenceMatcher(None, s["text"].strip(), answer).ratio() for s in samples)


def test_another_advantage_estimator(bubblewrap, tmp_path):
    samples = run_changed_copy("agent_rl", tmp_path, advantage="grpo", group_size=3, engine_ranks=0)
    groups = [list(group) for _, group in itertools.groupby(samples, lambda sample: sample["task"])]
    assert len(groups) == 4
    for group in groups:
        rewards, advantages = np.array([(sample["reward"], sample["advantage"]) for sample in group]).T
        assert [advantages.mean(), advantages.std(), np.corrcoef(rewards, advantages)[0, 1]] == pytest.approx([0, 1, 1])
