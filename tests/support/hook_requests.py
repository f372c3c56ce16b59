"""Build the plugin's requests, and send them to `recall-lessons` or `runtime-gate`."""

import json

OWNER_RUN = {"session": "agent:main:main", "owner": True}


def build_result_event(command, output, exit_code=0):
    result = {"content": [{"type": "text", "text": output}], "details": {"status": "completed", "exitCode": exit_code}}
    return {"event": "tool_result", "tool": "exec", "args": {"command": command}, "result": result}


def send_requests(home, program, requests, **options):
    """Run `program` on `requests`, and assert that each gets a response without an error."""
    stdin = "".join(f"{json.dumps(request)}\n" for request in requests)
    result = home.run_program(program, stdin=stdin, **options)
    assert ["error" in response for response in result.lines] == [False] * len(requests)
    return result
