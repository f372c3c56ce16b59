from datetime import timedelta

import pytest

from clawback.outbox.events import get_initiative_log
from clawback.outbox.sending import get_outbox_health
from clawback.outbox.store import edit_outbox, enqueue_messages, enqueue_notice, read_outbox, withdraw_messages
from tests.support.home import NOW
from tests.support.owner import build_message

DISK_ALERT = "The backup disk is 91% full and the nightly backup failed"


def enqueue_and_get_statuses(ctx, *messages):
    return [result.status for result in enqueue_messages(ctx, messages)]


@pytest.mark.parametrize(
    ("text", "expected_status"),
    [
        (DISK_ALERT.upper(), "repeat"),
        ("Nightly backup failed; the backup disk is now 91% full", "repeat"),
        (DISK_ALERT.replace("91", "99"), "queued"),
        (DISK_ALERT.replace("failed", "succeeded"), "queued"),
        ("Renew the domain", "queued"),
    ],
)
def test_suppresses_repeat_and_queues_changed_text(ctx, text, expected_status):
    assert enqueue_and_get_statuses(ctx, build_message("a", DISK_ALERT), build_message("b", text)) == [
        "queued",
        expected_status,
    ]
    assert enqueue_and_get_statuses(ctx, build_message("a", DISK_ALERT)) == ["known"]


@pytest.mark.parametrize(
    ("is_dismissed", "days", "expected_status"),
    [(False, 2, "repeat"), (False, 4, "queued"), (True, 29, "dismissed"), (True, 31, "queued")],
)
def test_suppression_ends_after_its_window(home, ctx, is_dismissed, days, expected_status):
    enqueue_messages(ctx, [build_message("a", DISK_ALERT)])
    with edit_outbox(ctx) as outbox:
        message = outbox.letters["a"]
        message.state, message.told_at, message.answered_at, message.dismissed = "told", NOW, NOW, is_dismissed
    assert enqueue_and_get_statuses(
        home.create_context(now=NOW + timedelta(days=days)), build_message("b", DISK_ALERT)
    ) == [expected_status]


def test_higher_priority_repeat_replaces_unsent_message(ctx):
    assert enqueue_and_get_statuses(
        ctx, build_message("a", DISK_ALERT, priority=2), build_message("b", DISK_ALERT, priority=5)
    ) == [
        "queued",
        "queued",
    ]
    assert [message.state for message in read_outbox(ctx).letters.values()] == ["withdrawn", "waiting"]


def test_logs_one_event_for_each_of_2000_messages(ctx):
    messages = [build_message(index, f"Close stale issue {index % 1500}") for index in range(2000)]
    assert enqueue_and_get_statuses(ctx, *messages) == ["queued"] * 1500 + ["repeat"] * 500
    assert [event.get_field("proposal_id") for event in get_initiative_log(ctx).read_records(ctx)] == [
        message.id for message in messages
    ]
    assert withdraw_messages(ctx, ["0", "1999"]) == ["0"]
    assert get_outbox_health(ctx).unsent_count == 1499


def test_redacts_secrets_before_storing(home, ctx):
    secret = "ghp_" + "a1B2" * 9
    enqueue_messages(ctx, [build_message("a", f"Revoke {secret}", detail=secret, guidance=secret, gist=secret)])
    enqueue_notice(ctx, "n", secret)
    assert read_outbox(ctx).letters["a"].text.startswith("Revoke ")
    assert len(read_outbox(ctx).letters) == 2
    assert not any(secret.encode() in content for content in home.read_files().values())


def test_queues_notice_once_with_invalid_config(home):
    home.write_config({"dleivery": {}})
    assert [enqueue_notice(home.create_context(), "typo", "Your config has a typo.") for _ in range(2)] == [True, False]
