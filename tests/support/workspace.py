"""Write and read the files of a workspace."""

import json

from clawback.outbox.events import get_initiative_log
from clawback.outbox.store import read_outbox


def list_outbox_messages(home, kind):
    return [message for message in read_outbox(home.create_context()).letters.values() if message.kind == kind]


def list_events(home, *types):
    ctx = home.create_context()
    return [event for event in get_initiative_log(ctx).read_records(ctx, archived=True) if event.type in types]


def write_workspace_file(home, relative_path, content):
    """Write `content` to `relative_path`. A value other than bytes or str is serialized as JSON."""
    path = home.workspace / relative_path
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content, indent=2)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def read_json(home, relative_path):
    return json.loads((home.workspace / relative_path).read_bytes())
