import sys

import numpy as np
import pytest
from helpers import DATA, ROOT, finish, write_jsonl
from matplotlib.image import imread

from common import UserError
from tools import plot


def write_run(folder, losses, settings):
    folder.mkdir()
    (folder / "config.yaml").write_text(f"{settings}\noutput_dir: {folder}")
    write_jsonl(folder / "metrics.jsonl", [{"step": step, "train/loss": loss} for step, loss in losses.items()])
    return str(folder)


def test_seeds_share_a_band_and_other_settings_do_not(tmp_path):
    runs = [
        write_run(tmp_path / "a", {1: 4, 2: 2, 3: 1}, "seed: 0\nlr: 1"),
        write_run(tmp_path / "lr=$2_$", {1: 9}, "seed: 0\nlr: 2"),
        write_run(tmp_path / "b", {1: 6, 2: None, 3: 2, 4: 0}, "seed: 1\nlr: 1"),
    ]
    (axes,) = (figure := plot.plot([plot.read_run(run) for run in runs], None)).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["a (2 runs)", "lr=$2_$"]
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[1, 5], [2, 2], [3, 1.5], [4, 0]], [[1, 9]]]
    corners = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices}
    assert corners == {(1, 4), (1, 6), (2, 2), (3, 1), (3, 2), (4, 0)}
    figure.savefig(tmp_path / "plot.png")  # Read as mathematics, the second name would be an error.
    assert list(plot.experiments([plot.read_run(f"all={run}") for run in runs])) == ["all"]


def test_an_edited_script_is_another_experiment_and_a_killed_run_is_drawn(tmp_path, capsys):
    for name, text in {"a": "x = 1", "b": "x = 1", "mine": "x = 2"}.items():
        write_run(tmp_path / name, {1: 4}, "lr: 1")
        (tmp_path / name / "source").mkdir()
        (tmp_path / name / "source/script.py").write_text(text)
    (tmp_path / "b/metrics.jsonl").write_text('{"step": 1, "train/loss": 3}\r\n\r\n{"step": 2, "tr')
    groups = plot.experiments([plot.read_run(str(folder)) for folder in sorted(tmp_path.iterdir())])
    assert {name: [run.curves["train/loss"] for run in runs] for name, runs in groups.items()} == {
        "a": [{1: 4}, {1: 3}],
        "mine": [{1: 4}],
    }
    assert "line 3 is unfinished" in capsys.readouterr().err


def test_smoothing_is_a_trailing_mean():
    assert plot.band([{1: 3, 2: 5, 4: 10, 9: 0}], smooth=3)[1].tolist() == [3, 4, 6, 5]


def test_the_command_draws_each_script_s_stored_run(tmp_path):
    runs = sorted(DATA.glob("checkpoint-v1/*/run"))
    code, output = finish([sys.executable, ROOT / "tools/plot.py", *runs, "--output", tmp_path / "new/a.png"])
    assert (len(runs), code) == (4, 0), output
    colours = np.unique((imread(tmp_path / "new/a.png")[..., :3] * 255).round().reshape(-1, 3), axis=0).tolist()
    assert all(colour in colours for colour in ([31, 119, 180], [255, 127, 14], [44, 160, 44], [214, 39, 40]))


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match=r"has no metrics\.jsonl"):
        plot.read_run(str(tmp_path))
    run = write_run(tmp_path / "a", {1: 4}, "seed: 0")
    with pytest.raises(UserError, match=r"no run has the metric loss\. They have: train/loss"):
        plot.plot([plot.read_run(run)], ["train/*", "loss"])
    with pytest.raises(UserError, match="line 2: train/loss is not a number"):
        plot.read_run(write_run(tmp_path / "b", {1: 4, 2: "high"}, "seed: 0"))
