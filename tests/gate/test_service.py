"""Request dispatch and deferred work in the resident gate."""

import msgspec

from clawback.interface.line_server import HookRequest
from tests.support.gate import PUSH_COMMAND, list_call_actions, list_notices, send_rules_command


def test_keeps_rules_and_reports_config_error_once(client, home):
    home.write_config({"gate": {"maxReviseCount": 1}})
    send_rules_command(client, "add Never push to main.")
    home.write_config({"gate": {"enabeld": False}})
    for _ in range(2):
        client.restart_gate()
        assert list_call_actions(client, PUSH_COMMAND) == ["block"]
        client.run_catch_up()
    [notice] = list_notices(client)
    assert "enabeld" in notice


def test_reports_open_incident_before_writing_it(client):
    result = {"content": "make: *** No rule to make target 'deploy'.  Stop.", "details": {"exitCode": 2}}
    fields = {"event": "tool_result", "session": "s", "owner": True, "tool": "exec", "result": result}
    response = client.gate.handle_request(msgspec.convert(fields | {"args": {"command": "make deploy"}}, HookRequest))
    assert (response["open"], client.event_names) == (True, [])
    client.gate.run_deferred_work()
    assert client.event_names == ["mistake_opened"]
    assert not client.open_session("other").send_exec_call("ls")["open"]
