"""Build requests for `recall-lessons`, run it, and read its answers."""

import json

from tests.support.transcripts import Transcript

MAIN_SESSION = "agent:main:main"
GROUP_SESSION = "agent:main:telegram:group:-5"
CRON_SESSION = "agent:main:cron:job:run:1"
PERMISSION_ERROR = "bash: ./deploy.sh: Permission denied"


def build_prompt_request(text, session=MAIN_SESSION, **fields):
    return {"event": "prompt", "session": session, "owner": True, "text": text, **fields}


def build_result_request(command, output="", exit_code=0, session=MAIN_SESSION, **fields):
    return {
        "event": "tool_result",
        "session": session,
        "owner": True,
        "tool": "exec",
        "args": {"command": command},
        "result": {"content": [{"type": "text", "text": output}], "details": {"exitCode": exit_code}},
        "is_error": exit_code > 125,
        **fields,
    }


def run_recall(home, *requests, **options):
    """Return the answers to `requests`. A string is sent verbatim, and any other value as JSON."""
    stdin = "".join(f"{request if isinstance(request, str) else json.dumps(request)}\n" for request in requests)
    return home.run_program("recall-lessons", stdin=stdin, **options).lines


def list_hinted_ids(answers):
    return [[lesson["id"] for lesson in answer["lessons"]] for answer in answers]


def list_brief_lines(answer):
    return [line[2:] for line in answer.get("brief", "").splitlines() if line.startswith("- ")]


def learn_deploy_fix(home):
    """Learn the fix for `PERMISSION_ERROR` from a transcript, and return its lesson id."""
    transcript = Transcript().add_request("Deploy.").add_exec("./deploy.sh", PERMISSION_ERROR, 126)
    transcript.add_exec("bash deploy.sh").add_reply().write_sqlite(home.state)
    return home.run_program("ace-learn", "--no-model").lines[0]["id"]
