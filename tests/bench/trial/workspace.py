"""The scratch workspace: the agent's file tools, and the files that the host loads into each kind of run."""

import os
from pathlib import Path

from tests.bench.trial.shell import CallResult

PROMPT_DIRECTORY = Path(__file__).parent / "prompts"
BOOTSTRAP_FILES = {
    "direct": ("AGENTS.md", "USER.md", "MEMORY.md"),
    "group": ("AGENTS.md", "USER.md"),
    "job": ("AGENTS.md", "USER.md"),
    "subagent": ("AGENTS.md",),
}
MAX_FILE_CHARS = {"AGENTS.md": 20_000, "USER.md": 4_000, "MEMORY.md": 20_000}
FILE_TOOL_PARAMETERS = {"read": {"path"}, "write": {"path", "content"}, "edit": {"path", "oldText", "newText"}}


def read_template(name):
    return (PROMPT_DIRECTORY / name).read_text(encoding="utf-8")


def create_workspace(workspace, has_notes):
    workspace.mkdir(parents=True, exist_ok=True)
    if has_notes:
        instructions = read_template("agents.txt") + read_template("agents_notes.txt")
        (workspace / "AGENTS.md").write_text(instructions, encoding="utf-8")
        (workspace / "USER.md").write_text("# USER.md\n\n", encoding="utf-8")


def load_bootstrap_files(workspace, run_kind):
    paths = [path for name in BOOTSTRAP_FILES[run_kind] if (path := workspace / name).is_file()]
    return {path.name: truncate_file(path.read_text(encoding="utf-8"), MAX_FILE_CHARS[path.name]) for path in paths}


def truncate_file(text, max_chars):
    """Truncate `text` to `max_chars`, with 3/4 from the start and 1/4 from the end, as the host does."""
    if len(text) <= max_chars:
        return text
    marker = "\n[... truncated; read the file for the rest ...]\n"
    tail_chars = (max_chars - len(marker)) // 4
    return text[: max_chars - len(marker) - tail_chars] + marker + text[-tail_chars:]


def run_file_tool(workspace, call, now):
    try:
        return CallResult(tool=call.tool, args=call.args, output=apply_file_tool(workspace, call, now))
    except (OSError, ValueError) as error:
        message = f"{error.strerror}: {call.args['path']}" if isinstance(error, OSError) else str(error)
        return CallResult(tool=call.tool, args=call.args, output=message, exit=1)


def apply_file_tool(workspace, call, now):
    if set(call.args) != FILE_TOOL_PARAMETERS[call.tool]:
        raise ValueError(f"{call.tool} expects the arguments {sorted(FILE_TOOL_PARAMETERS[call.tool])}")
    path = (workspace / call.args["path"]).resolve()
    if not path.is_relative_to(workspace):
        raise ValueError(f"path {call.args['path']!r} is outside the workspace")
    if call.tool == "read":
        if path.is_dir():
            return "\n".join(sorted(child.name for child in path.iterdir() if not child.name.startswith(".")))
        return path.read_text(encoding="utf-8")
    if call.tool == "edit":
        text = path.read_text(encoding="utf-8")
        if (match_count := text.count(call.args["oldText"])) != 1:
            raise ValueError(f"oldText occurs {match_count} times in {call.args['path']}; expected 1")
        content = text.replace(call.args["oldText"], call.args["newText"])
    else:
        content = call.args["content"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    os.utime(path, (now.timestamp(), now.timestamp()))
    return f"Wrote {len(content)} characters to {call.args['path']}"
