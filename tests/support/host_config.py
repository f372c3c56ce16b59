"""Write OpenClaw's config into a scratch home."""

import json


def write_host_config(home, **config):
    (home.state / "openclaw.json").write_text(json.dumps(config))
