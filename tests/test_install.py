"""The wheel, in an environment of its own, away from the checkout. Only the dependencies are borrowed."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from helpers import DATA, ROOT, arguments, finish, metrics, torchrun_command

import sft
from common import UserError, presets

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    unwanted = shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=unwanted)
    venv.create(folder / "venv", symlinks=True)
    pip, python = [sys.executable, "-m", "pip"], folder / "venv/bin/python"
    subprocess.run([*pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, source], check=True)
    subprocess.run([*pip, "--python", python, "install", "--quiet", "--no-deps", *folder.glob("*.whl")], check=True)
    shutil.rmtree(source)
    # A folder that is named here is searched, but its own .pth files, and so the editable install, are not read.
    (next(folder.glob("venv/lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python


def test_a_preset_runs_by_name_with_its_data_and_the_tools_run(python, tiny, tmp_path):
    command = torchrun_command(1, "-m", "sft", "--config", "demo/sft", "--model", tiny, "--max-steps", 1)
    code, output = finish([python, *command[1:]], cwd=tmp_path)
    assert code == 0, output
    assert "/site-packages/configs/demo/sft_train.jsonl: 88 rows" in output
    assert [row["step"] for row in metrics(tmp_path / "runs/demo-sft")] == [0, 1]

    for *words, expected in [
        ("tools.plot", "runs/demo-sft", "plot.png"),
        ("tools.convert", DATA / "source-configs/dllm_rl.yaml", "update_size: 64"),
        ("tools.corrections", "--help", "--expert-url"),
    ]:
        code, output = finish([python, "-m", *words], cwd=tmp_path)
        assert (code, expected in output) == (0, True), output


@pytest.mark.parametrize("script", ["rloo_ebm", "trace_rl", "agent_rl"])
def test_a_demo_says_which_commands_make_its_warm_up(script, python, tmp_path):
    code, output = finish([python, "-m", script, "--config", f"demo/{script}"], cwd=tmp_path)
    assert code == 1
    make, warm_up = (command.split() for command in output.partition("Make it with:")[2].split("&&"))
    assert finish([python, *make[1:]], cwd=tmp_path)[0] == 0
    code, output = finish([python, *warm_up[1:], "--max-steps", "1"], cwd=tmp_path)
    assert code == 0, output
    code, output = finish([python, "-m", script, "--config", f"demo/{script}", "--dry-run"], cwd=tmp_path)
    assert code == 0, output


def test_a_file_comes_before_a_preset_and_a_wrong_name_lists_the_presets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sft_swe_agent").write_text("model: mine\ndata: configs/mine.jsonl")
    assert arguments(sft, config="sft_swe_agent").data == "configs/mine.jsonl"
    with pytest.raises(UserError, match=r"configs/demo/sft\.yaml: it is neither a file nor a preset .*demo/sft, "):
        presets.find("configs/demo/sft.yaml")
