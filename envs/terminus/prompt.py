"""Everything that the agent is told."""

from pathlib import Path
from typing import Any

from common import UserError

PROMPT = """\
You are working in a Linux terminal, which you control by typing. Reply with one JSON object and nothing else:

{{
  "analysis": "What the screen shows, and what is left to do.",
  "plan": "What you will type next, and why.",
  "commands": [{{"keystrokes": "ls -l\\n", "duration": 0.5}}],
  "task_complete": false
}}

- Keep the fields in this order. The list of commands may be empty.
- Keystrokes are typed exactly as given, so end a shell command with \\n. Only the last command may lack it.
- To press a key, give its tmux name alone, such as C-c, C-d, Escape or Up, and make it the last command.
- After each command, its duration passes: seconds, up to 60. Nothing waits for a program, and nothing stops it. To
  wait longer, send empty keystrokes.
- Set task_complete to true when the task is done. You will be asked to confirm.

Your task:
{instruction}

{terminal_state}
"""
SCREEN = "Current Terminal Screen:"
NEW_OUTPUT = "New Terminal Output:"
CONFIRM = "Is the task really done? It cannot be changed afterwards. To finish, set task_complete to true again."
TOO_LONG = "Your reply ran past the token limit, so nothing was typed. Send a shorter one."
REJECTED = "Nothing was typed, because {}. Reply with one JSON object in the required form."
FAULTS = {
    "no_object": "the reply holds no complete JSON object",
    "invalid_json": "the reply is not valid JSON",
    "missing_field": "analysis, plan or commands is missing",
    "commands_type": "commands is not a list",
    "bad_command": "a command is not an object with a keystrokes string",
    "text_before": "there is text before the JSON object",
    "text_after": "there is text after the JSON object",
    "field_order": "the fields are not in the order analysis, plan, commands",
    "field_type": "analysis or plan is not a string",
    "complete_type": "task_complete is not true or false",
    "duration_missing": "a command has no duration",
    "duration_type": "a duration is not a number",
    "unknown_command_field": "a command has a field other than keystrokes and duration",
    "no_newline": "a command other than the last does not end with a newline",
    "repaired": "the JSON had to be repaired",
}


def read_prompt_template(args: Any) -> str:
    """The first message, with {instruction} and {terminal_state}: the file `args.prompt_template`, or else ours."""
    try:
        path = args.prompt_template and Path(args.prompt_template).expanduser()
        template = path.read_text(encoding="utf-8-sig") if path else PROMPT
        filled = template.format(instruction="\0", terminal_state="\1")
    except (OSError, ValueError, LookupError, AttributeError) as error:
        raise UserError(f"--prompt-template {args.prompt_template} (are its braces doubled?): {error!r}") from error
    if not ("\0" in filled and "\1" in filled):
        raise UserError(f"--prompt-template {args.prompt_template} needs both {{instruction}} and {{terminal_state}}")
    return template
