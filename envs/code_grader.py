"""The share of a task's tests that a reply's program passes. The program runs only in the sandbox."""

import re

from envs import sandbox


def last_program(text: str) -> str | None:
    """What the last closed ```python fence holds."""
    programs = re.findall(r"```python((?:(?!```).)*)```(?!python)", text, re.DOTALL)
    return programs[-1].strip() if programs else None


def score_function(program: str, tests: list[str], seconds: float) -> float:
    """Each test is Python source, run beside the program. They share one limit, plus 2 seconds to start."""
    passed, _ = sandbox.run_tests(program, tests, seconds + 2)
    return sum(passed) / len(passed)


def score_stdio(program: str, inputs: list[str], outputs: list[str], seconds: float) -> float:
    """The program is run on each input, and must exit with 0 and print the words of its output."""

    def passes(given: str, expected: str) -> bool:
        limits = sandbox.Limits(seconds, output_bytes=2**20 + 2 * len(expected.encode()))
        outcome = sandbox.run([sandbox.PYTHON, "main.py"], given.encode(), limits, {"main.py": program.encode()})
        return outcome.exit_code == 0 and outcome.stdout.split() == expected.encode().split()

    return sum(map(passes, inputs, outputs)) / len(inputs)
