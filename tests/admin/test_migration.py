import hashlib
import json

from clawback.admin.migration import import_sapience_outbox
from clawback.outbox.store import edit_outbox, enqueue_messages, read_outbox
from tests.support.home import NOW
from tests.support.owner import build_message
from tests.support.sapience import QUEUED, READ_ONLY_FILES
from tests.support.workspace import write_workspace_file


def test_imports_queue_delivered_texts_and_budgets_once(home, ctx, capsys):
    timestamp = NOW.isoformat()
    legacy_files = {
        "pending-deliveries": [
            {
                "id": "i1",
                "kind": "item",
                "prompt": "[SAPIENCE: ACT] Do it.",
                "text": "Merge it",
                "queued_at": timestamp,
            },
            {"id": "digest-1", "kind": "digest", "prompt": "[SAPIENCE: WEEKLY DIGEST] Sum up.", "queued_at": timestamp},
            {"id": "broken"},
        ],
        "delivered-ledger": [{"key": hashlib.sha256(b"renew the domain").hexdigest()[:16], "ts": timestamp}],
        "push-state": {"date": "2026-09-02", "count": 4},
        "calibrate-state": {"date": "2026-09-01", "count": 3},
    }
    (directory := home.workspace / "sapience").mkdir()
    for name, content in legacy_files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    import_sapience_outbox(ctx)
    assert enqueue_messages(ctx, [build_message("a", "Renew  the Domain")])[0].status == "repeat"
    assert "entry 3 was not imported" in capsys.readouterr().err
    with edit_outbox(ctx) as outbox:
        assert [(message.kind, message.text) for message in outbox.letters.values()] == [
            ("propose", "Merge it"),
            ("notice", "Sum up."),
        ]
        assert (outbox.spent.pushes, outbox.spent.learning) == (4, 0)
        outbox.letters.clear()
    import_sapience_outbox(ctx)
    assert read_outbox(ctx).letters == {}


def test_dry_run_of_delivery_shows_legacy_queue(home):
    path = "sapience/pending-deliveries.json"
    write_workspace_file(home, path, READ_ONLY_FILES[path])
    original_files = home.read_files()
    assert QUEUED in [line["text"] for line in home.call_program("drain-deliveries", "--dry-run").lines]
    assert home.read_files() == original_files
