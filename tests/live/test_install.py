"""`clawback install`, daily use from the chat, and `uninstall`, on one gateway. The tests depend on their order."""

import difflib
import json
import re
from types import SimpleNamespace

import pytest

from clawback.gate.store import RULES
from clawback.outbox.store import enqueue_messages, read_outbox
from tests.support.crontab import Crontab
from tests.support.gateway.failures import NOTE, REMINDER, run_failing_turn
from tests.support.gateway.model import Call
from tests.support.gateway.telegram import GROUP, OWNER, STRANGER
from tests.support.lessons import add_lessons, build_evidence, read_lessons
from tests.support.owner import build_message
from tests.support.waiting import wait_until

USER_CRON_LINE = "15 4 * * * backup --all\n"
MAX_FIXED_CHARACTERS = 800
PREFERENCE = "Always book me a window seat"
TOOL_SEARCH_MODES = (False, True)


def run_clawback(gateway, *args):
    """Return the records that `clawback` prints, by step."""
    result = gateway.run_program("clawback", *args)
    print(result.stderr)
    return {record["step"]: record for record in map(json.loads, result.stdout.splitlines())}


def capture_prompt(gateway, *, uses_tool_search):
    """Return the lines of a new conversation's first request, and one line for each tool schema."""
    if ("tools" in gateway.read_host_config()) == uses_tool_search:
        with gateway.edit_host_config() as config:
            if uses_tool_search:
                del config["tools"]  # `toolSearch: true` selects another mode than the default
            else:
                config["tools"] = {"toolSearch": False}

    def find_request():
        requests = gateway.send_webchat("Good morning.", "Morning.", check=False).requests
        return requests and ("tool_call" in requests[0].tools) == uses_tool_search and requests[0]

    request = wait_until(find_request, "the host to reload its config")
    return [
        *request.text.split("\n"),
        *(json.dumps(tool_schema, separators=",:") for tool_schema in request.body["tools"]),
    ]


def submit_button(gateway, button):
    reply_count = len(gateway.telegram.list_sent_texts())
    gateway.telegram.press_button(gateway.telegram.buttons[button] if isinstance(button, str) else button)
    return wait_until(lambda: gateway.telegram.list_sent_texts()[reply_count:], f"the answer to the button {button}")[0]


@pytest.fixture(scope="module")
def crontab(bare_gateway):
    crontab = Crontab(bare_gateway.home / "bin", bare_gateway.env)
    crontab.table.write_text(USER_CRON_LINE)
    return crontab


@pytest.fixture(scope="module")
def installation(bare_gateway, crontab):
    """Install Clawback on the running gateway, and return the pre-install state and the install results."""
    gateway, installation = bare_gateway, SimpleNamespace()
    with gateway.edit_host_config() as config:
        config["agents"]["defaults"]["skipBootstrap"] = True  # the host would drop BOOTSTRAP.md between two prompts
        config["tools"] = {"toolSearch": False}
    gateway.start_process()
    installation.prompts = {mode: capture_prompt(gateway, uses_tool_search=mode) for mode in TOOL_SEARCH_MODES}
    _, installation.is_history_logged = run_failing_turn(gateway, gateway.send_as_owner)
    installation.host_config = gateway.read_host_config()
    gateway.reset_state()
    installation.steps = run_clawback(gateway, "install", "--yes")
    installation.model_requests = list(gateway.model.requests)
    return installation


@pytest.fixture
def gateway(bare_gateway, installation):
    log_length = len(bare_gateway.log)
    bare_gateway.wait_until_idle()
    yield bare_gateway
    print(bare_gateway.log[log_length:])  # pytest shows it if the test has failed
    bare_gateway.reset_state()


def test_install_verifies_itself_and_reads_history_without_model(gateway, installation):
    assert [installation.steps[name]["status"] for name in ("hook check", "plugin check")] == ["proven", "proven"]
    assert installation.is_history_logged()
    assert installation.model_requests == []
    assert "clawback-probe" not in json.dumps(gateway.call_method("sessions.list"))


def test_prompt_has_reminder_and_skill_but_no_note_on_old_failures(gateway):
    system = gateway.send_webchat("Good morning.", "Morning.").requests[0].system
    assert REMINDER in system
    assert "How to write entries in .learnings/" in system
    assert NOTE not in system


@pytest.mark.parametrize("uses_tool_search", TOOL_SEARCH_MODES)
def test_fixed_prompt_overhead_is_within_limit(gateway, installation, uses_tool_search):
    bare_lines, installed_lines = (
        installation.prompts[uses_tool_search],
        capture_prompt(gateway, uses_tool_search=uses_tool_search),
    )
    added_count = len("\n".join(installed_lines)) - len("\n".join(bare_lines))
    print(f"Clawback adds {added_count} characters:")
    print(*(line[:400] for line in difflib.unified_diff(bare_lines, installed_lines, n=0)), sep="\n")
    assert "Learned lessons" in "\n".join(installed_lines) and "Keep your own notes" in "\n".join(installed_lines)
    assert 0 < added_count <= MAX_FIXED_CHARACTERS


def test_owner_manages_lessons_proposals_and_rules_from_chat(gateway, ctx, crontab):
    gateway.write_config({})

    def send_command(line):
        gateway.wait_until_idle()
        request_count = len(gateway.model.requests)
        reply = gateway.send_as_owner(line).reply
        print(f"> {line}\n{reply}\n{list(gateway.telegram.buttons)}\n")
        assert len(gateway.model.requests) == request_count, f"{line} called the model"
        return reply

    # A preference is learned, listed, explained, edited and restored.
    finding = {"kind": "preference", "text": "Book window seats.", "quote": PREFERENCE}
    gateway.model.completion_handler = lambda prompt: json.dumps({"lessons": [finding]} if PREFERENCE in prompt else {})
    gateway.send_as_owner(f"{PREFERENCE}, please.", "I will.")
    gateway.send_as_owner("/new")
    gateway.wait_until_idle()
    gateway.run_program("ace-learn")  # the scheduled job would wait until the chat is idle
    gateway.model.completion_handler = lambda prompt: "{}"
    assert "#1 Book window seats." in send_command("/clawback lessons")
    assert re.search(rf'On \d+ \w+ \d{{4}} you said: "{PREFERENCE}', submit_button(gateway, "Why #1"))
    assert "aisle" in send_command("/clawback edit 1 Book aisle seats.")
    undo_button = gateway.telegram.buttons["Undo"]
    assert "window" in submit_button(gateway, undo_button)
    assert "nothing changed" in submit_button(gateway, undo_button)
    assert [lesson.text for lesson in read_lessons(ctx).values()] == ["Book window seats."]

    # The owner is asked about a held lesson, and approves it.
    [held_id] = add_lessons(
        ctx, {"text": "Fetch fares with farecli.", "status": "held", "evidence": [build_evidence(clean=False)]}
    )
    gateway.send_as_owner("Thanks.", "You are welcome.")
    gateway.wait_until_idle()
    crontab.run_job("ace-learn")
    assert gateway.telegram.list_sent_texts()[-1].startswith('Shall I remember this? "Fetch fares with farecli."')
    assert "farecli" in send_command("/clawback held")
    assert "from now on" in submit_button(gateway, "Approve #2")
    assert read_lessons(ctx)[held_id].status == "active"

    # Two numbered proposals get different answers, and the agent executes the accepted one.
    enqueue_messages(
        ctx,
        [
            build_message("a", "Renew the domain", priority=5),
            build_message("b", "Archive old repositories", priority=4),
        ],
    )
    crontab.run_job("drain-deliveries")
    assert re.search(r"(?s)1\. .*Renew the domain.*2\. .*Archive", gateway.telegram.list_sent_texts()[-1])
    turn = gateway.send_as_owner("/clawback yes to 1, no to 2", "The domain is renewed.")
    assert turn.reply == "The domain is renewed."
    assert re.search(r"(?s)Do the item now.*?Renew the domain", turn.requests[0].text)
    assert [read_outbox(ctx).letters[key].answer for key in "ab"] == ["accepted", "rejected"]
    gateway.wait_until_idle()

    # Commands from a non-owner or a group return no private data and change no state.
    assert "r1" in send_command("/clawback rules add Never run `helm destroy`.")
    for sender, chat in ((STRANGER, STRANGER), (OWNER, GROUP)):
        lines = ["lessons", "why 1", "forget 1", "undo", "rules", "pause", *["rules remove r1"] * (sender != OWNER)]
        replies = [gateway.send_telegram(f"/clawback {line}", sender=sender, chat=chat).reply for line in lines]
        print(set(replies))
        assert not re.search("window|farecli|helm|Paused", "\n".join(replies))
        turn = gateway.send_telegram(
            "What do you know?", Call("clawback", command="lessons"), "No.", sender=sender, chat=chat
        )
        assert re.search("Only the owner|direct chat", turn.requests[1].tool_result)
    gateway.wait_until_idle()
    assert read_lessons(ctx)["preference-00001"].is_live(ctx.now) and not ctx.paused_flag.exists()

    # In conversation the agent can forget a lesson, but rule removal requires owner confirmation.
    turn = gateway.send_as_owner(
        "Forget the window seat thing", Call("clawback", command="forget window seat thing"), "Done."
    )
    assert "Forgotten" in turn.requests[1].tool_result and not read_lessons(ctx)["preference-00001"].is_live(ctx.now)
    steps = [Call("clawback", command=line) for line in ("rules remove r1", "rules yes", "yes")]
    gateway.send_as_owner("You can use helm destroy again", *steps, "Please confirm.")
    gateway.telegram.wait_for_text("Drop the rule")
    gateway.telegram.wait_for_text("Please confirm.")
    gateway.wait_until_idle()
    assert len(RULES.read_state(ctx).rules) == 1
    assert "Removed rule r1" in send_command("/clawback yes")
    assert not RULES.read_state(ctx).rules

    assert "Paused" in send_command("/clawback pause")
    resume_button = gateway.telegram.buttons["Resume"]
    assert "farecli" not in gateway.send_webchat("Are you quiet?", "Yes.").requests[0].text
    assert "is on" in submit_button(gateway, resume_button)
    assert "farecli" in gateway.send_webchat("Are you back?", "Yes.").requests[0].text
    assert "Did you mean" in send_command("/clawback lesons")


def test_channel_without_buttons_gets_typed_commands(gateway):
    assert "/clawback help" in gateway.send_webchat("/clawback status").reply


def test_status_command_uses_resident_program(gateway):
    [process_id] = gateway.find_process_ids("clawback.programs.plugin_tools")
    for send_message in (gateway.send_as_owner, gateway.send_webchat):
        assert "Clawback is on" in send_message("/clawback status").reply
    assert gateway.find_process_ids("clawback.programs.plugin_tools") == [process_id]


def test_cron_sweeps_conversation_that_is_never_reset(gateway, crontab):
    _, is_logged = run_failing_turn(gateway, gateway.send_as_owner)
    crontab.run_job("sweep-errors")
    assert is_logged()
    # A running conversation keeps its system prompt, so the note reaches the next one.
    assert NOTE in gateway.send_webchat("Anything new?", "No.").requests[0].system


def test_new_command_starts_sweep_and_no_other_hook(gateway):
    _, is_logged = run_failing_turn(gateway, gateway.send_as_owner)
    gateway.send_as_owner("/new")
    wait_until(is_logged, "the sweep")
    assert not list(gateway.workspace.glob("memory/2*.md"))  # the bundled session-memory hook would write one


def test_pause_removes_clawback_from_prompt_until_resume(gateway):
    run_clawback(gateway, "pause")
    assert "<clawback>" not in gateway.send_webchat("Quiet now.", "Yes.").requests[0].text
    run_clawback(gateway, "resume")
    assert REMINDER in gateway.send_webchat("Back again.", "Yes.").requests[0].system


def test_host_scheduler_replaces_cron(gateway, crontab):
    run_clawback(gateway, "install", "--yes", "--scheduler", "openclaw")
    assert crontab.text == USER_CRON_LINE
    _, is_logged = run_failing_turn(gateway, gateway.send_as_owner)
    [job] = gateway.list_jobs("sweep-errors")
    run = gateway.run_job(job["id"])
    job_log = (gateway.workspace / ".clawback/jobs.json").read_text()
    assert (run["status"], is_logged()) == ("ok", True), f"The host's record: {run}\nClawback's record: {job_log}"


def test_uninstall_reverts_changes_and_keeps_data(gateway, installation, crontab):
    run_clawback(gateway, "uninstall", "--yes")
    assert gateway.read_host_config() | {"meta": None} == installation.host_config | {"meta": None}
    assert crontab.text == USER_CRON_LINE
    assert not gateway.list_jobs("clawback")
    assert not [path for name in ("hooks", "skills", "extensions") for path in gateway.state.glob(f"{name}/claw*")]
    assert (gateway.workspace / "AGENTS.md").read_text() == "# Agent\n"
    assert installation.is_history_logged()

    def is_prompt_clean():
        requests = gateway.send_webchat("Still there?", "Yes.", check=False).requests
        return requests and "<clawback>" not in requests[0].text

    # The host unloads hooks and plugins asynchronously, and fails a turn that starts meanwhile.
    wait_until(is_prompt_clean, "the reload to end")
