"""The shapes that conversation rows come in, read as one: a list of messages, and which of them are flagged."""

from typing import Any

from common import UserError
from common.data import fields_of, parsed

Message = dict[str, Any]

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "ipython": "tool"}
SHAREGPT_KEYS = {"from": "role", "value": "content"}
# The value of each flag that means "train this turn".
FLAGS = {"mask_input_ids": False, "masked": False, "weight": True, "train": True, "training": True, "loss": True}
UNSUPPORTED_FLAGS = ("train_detail", "training_detail", "loss_mask")


def as_function(value: Any, what: str) -> dict[str, Any]:
    """A tool or a call in OpenAI's wrapping, which templates expect."""
    wrapped = fields_of(value, what)
    wrapped = wrapped if "function" in wrapped else {"type": "function", "function": wrapped}
    function = fields_of(wrapped["function"], what)
    if not isinstance(function.get("name"), str):
        raise UserError(f"{what} has no name")
    return wrapped | {"function": function}


def read_message(raw: Any) -> Message:
    message = fields_of(raw, "a message")
    message = {SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    role, content = message.get("role"), message.get("content", "")
    if not isinstance(role, str) or role not in ROLES:
        raise UserError(f"unknown role {role!r}; the known ones are {', '.join(ROLES)}")
    for alias in message.keys() & {"reasoning", "thinking"}:
        message.setdefault("reasoning_content", message[alias])
    if not message.keys() & {"content", "tool_calls", "function_call", "reasoning_content"}:
        raise UserError(f"it has no content, only {list(message)}")
    calls = message.pop("tool_calls", None) or message.pop("function_call", [])
    if role == "function_call":  # ShareGPT keeps the calls in the text.
        calls, content = content, ""
    calls = parsed(calls, object, "the tool calls")
    for call in calls if isinstance(calls, list) else [calls]:
        call = as_function(call, "a tool call")
        function = call["function"]
        # As a dict: some templates would escape a string a second time.
        function["arguments"] = parsed(function.get("arguments") or {}, dict, "a tool call's arguments")
        message.setdefault("tool_calls", []).append(call)
    parts = content if isinstance(content, list) else [content]
    return message | {"role": ROLES[role], "content": "".join(map(text_of, parts))}


def text_of(part: Any) -> str:
    if isinstance(part, dict) and part.get("type", "text") == "text":
        if any(part.get(flag) is not None for flag in FLAGS):
            raise UserError("loss flags on parts of a message are not supported; flag the whole message")
        part = fields_of(part, "a part").get("text", part.get("content"))
    if not isinstance(part, str):
        raise UserError(f"content must be text, not {part!r:.80}")
    return part


def is_trained(message: Message, flags: dict[str, bool], trainable: bool) -> bool:
    """What the message's flags say. Anything doubtful is an error: a flag read wrongly would undo the method."""
    votes = {}
    unsupported = (message.keys() & UNSUPPORTED_FLAGS) - flags.keys()
    if flags and unsupported:
        raise UserError(f"{min(unsupported)} is not supported; flag whole turns, with mask_input_ids for one")
    for name in sorted(flags.keys() & message.keys()):
        if message[name] not in (0, 1):  # Not truthiness: the string "false" is true.
            raise UserError(f"{name} must be true, false, 0 or 1, not {message[name]!r}")
        votes[name] = message[name] == flags[name]
    if len(set(votes.values())) > 1:
        raise UserError(f"its flags disagree: {', '.join(f'{name}={message[name]}' for name in votes)}")
    if any(votes.values()) and not trainable:
        raise UserError(f"{min(votes)} marks it as trained, but only assistant turns outside `prompt` can be")
    return trainable and all(votes.values())


def read_conversation(row: dict[str, Any], flags: dict[str, bool]) -> tuple[list[Message], list[int]]:
    """The row's messages, and the indices of the trained ones."""
    columns: list[str] = [name for name in ("messages", "conversations") if name in row]
    if not columns and "prompt" in row:
        columns = ["prompt", *(name for name in ("completion", "response") if name in row)]
    if len(columns) != (2 if "prompt" in columns else 1):
        raise UserError(f"expected one of messages, conversations, or prompt with completion; found {list(row)}")
    messages: list[Message] = []
    trained = []
    for column in columns:
        for number, raw in enumerate(parsed(row[column], list, column), 1):
            try:
                message = read_message(raw)
                if is_trained(message, flags, trainable=message["role"] == "assistant" and column != "prompt"):
                    trained.append(len(messages))
            except UserError as error:
                raise UserError(f"message {number} of `{column}`: {error}") from error
            messages.append(message)
    if not row.get("system") or not messages:
        return messages, trained
    system = read_message({"role": "system", "content": row["system"]})
    if messages[0]["role"] != "system":
        return [system, *messages], [index + 1 for index in trained]
    if messages[0]["content"] != system["content"]:
        raise UserError("the `system` column and the system message differ")
    return messages, trained
