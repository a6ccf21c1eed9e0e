import json
import os
import pty
import struct
import subprocess
import sys
import termios

from helpers import CASES, ROOT, column, flags, run

from common.logging import say

SETTINGS = {"data": CASES / "uneven_lengths.jsonl", "batch_size": 1, "epochs": 1}


def wandb_history(folder):
    """The logged steps, read from the file that `wandb sync` would send."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    # A LevelDB log: after a 7-byte header, 32 KiB blocks of fragments, each (checksum, length, kind, bytes).
    log, at, pending, records = file.read_bytes(), 7, b"", []
    while at + 7 <= len(log):
        _, length, kind = struct.unpack_from("<IHB", log, at)
        pending, at = pending + log[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or the last fragment of one.
            records.append(Record.FromString(pending))
            pending = b""
        at += -at % 32768 if -at % 32768 < 7 else 0
    items = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in items]


def test_wandb_gets_the_metrics_and_the_key_is_written_nowhere(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", key := "d" * 40)
    rows = run(model=tiny, **SETTINGS, log_every=2, wandb_project="tests", output_dir=tmp_path)
    history = wandb_history(tmp_path)
    assert column(rows, "step") == [1, 2, 3, 4, 5]
    assert [{name: row[name] for name in rows[0]} for row in history] == [rows[1], rows[3], rows[4]]
    assert [line[:8] for line in capsys.readouterr().out.splitlines() if line.startswith("step ")] == [
        "step 2/5",
        "step 4/5",
        "step 5/5",
    ]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]


def test_a_terminal_gets_a_progress_bar_and_wandb_stays_off(tiny, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [sys.executable, ROOT / "sft.py", *flags(model=tiny, **SETTINGS, output_dir=tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal):
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(screen, 4096):
                shown += chunk
        except OSError:  # How Linux says that the other end has closed.
            pass
    assert b"5/5 [" in shown
    assert b"<00:00" in shown  # The time left.
    assert not (tmp_path / "wandb").exists()


def test_terminal_codes_in_data_are_shown_not_obeyed(capsys):
    say("\x1b[2Jok\r\n\tend")
    assert capsys.readouterr().out == "\\x1b[2Jok\\r\n\tend\n"
