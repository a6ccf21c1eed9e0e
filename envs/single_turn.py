"""Tasks that take one reply: math, code and exact answers. What a record must hold, and which grader it gets."""

from typing import Any

from common import UserError
from common.data import MOST_ROW, parsed, text_in
from envs.code_grader import last_program, score_function, score_stdio
from envs.math_grader import score_math

Task = dict[str, Any]  # `kind`, and the record's fields that grading needs.

FENCE = "Give the whole program in one ```python code block."
INSTRUCTIONS = {
    "math": "\n\nWork through it step by step, then give the final answer inside \\boxed{}.",
    "stdio": f"\n\nWrite a Python program that reads standard input and prints the result. {FENCE}",
    "function": f"\n\n{FENCE}",
    "exact": "",
}


def read_task(record: dict[str, Any]) -> Task:
    def texts(key: str) -> list[str]:
        items = parsed(record.get(key), list, f"`{key}`")
        if not items:
            raise UserError(f"`{key}` is empty, so any program would pass")
        return [text_in({key: item}, key, MOST_ROW) for item in items]  # Never tokenised, so they may be long.

    method = record.get("test_method")
    seconds = record.get("test_time_limit", 1)
    if method is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise UserError(f"`test_time_limit` must be a number of seconds, not {seconds!r}")
    if method == "stdio":
        inputs, outputs = texts("test_input"), texts("test_output")
        if len(inputs) != len(outputs):
            raise UserError(f"{len(inputs)} of `test_input` but {len(outputs)} of `test_output`")
        return {"kind": "stdio", "inputs": inputs, "outputs": outputs, "seconds": seconds}
    if method == "function":
        prefix = text_in(record, "prefix").removesuffix("\n") if "prefix" in record else ""
        return {"kind": "function", "tests": texts("test_list"), "prefix": prefix, "seconds": seconds}
    if method is not None:
        raise UserError(f"`test_method` must be stdio or function, not {method!r}")
    if "ground_truth_answer" in record:
        return {"kind": "math", "answer": text_in(record, "ground_truth_answer")}
    if not record.keys() & {"answer", "response"}:
        raise UserError(f"expected `ground_truth_answer`, `test_method` or `answer`; found {list(record)}")
    return {"kind": "exact", "answer": text_in(record, "answer" if "answer" in record else "response")}


def score(task: Task, text: str) -> float:
    """From 0 to 1: whether the answer is right or, for code, the share of tests passed."""
    if task["kind"] == "exact":
        return float(text.strip() == task["answer"].strip())
    if task["kind"] == "math":
        return score_math(text, task["answer"])
    program = last_program(task.get("prefix", "") + text)
    if program is None:
        return 0.0
    if task["kind"] == "function":
        return score_function(program, task["tests"], task["seconds"])
    return score_stdio(program, task["inputs"], task["outputs"], task["seconds"])
