"""Whether a reply's last boxed answer equals the expected one."""

import itertools
import re


def score_math(text: str, expected: str) -> float:
    answer = last_boxed(text)
    return float(answer is not None and same_math(answer, expected))


def last_boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds, if its braces balance."""
    _, found, rest = text.rpartition("\\boxed{")
    depths = itertools.accumulate((character == "{") - (character == "}") for character in rest)
    end = next((index for index, depth in enumerate(depths) if depth < 0), None)
    return rest[:end] if found and end is not None else None


def same_math(answer: str, expected: str) -> bool:
    """Call it on the main thread: math-verify times itself with a signal."""
    from math_verify import LatexExtractionConfig, parse, verify

    bases = {match[1] for text in (answer, expected) if (match := re.search(r"\d_\{?(\d+)", text))}
    if len(bases) > 1:  # math-verify takes 52_8 to equal 52_9.
        return False
    gold, given = (parse(f"\\boxed{{{text}}}", [LatexExtractionConfig()]) for text in (expected, answer))
    return answer.strip() == expected.strip() or verify(gold, given)
