"""The subset of `openclaw` that the setup commands use, with no gateway running. tests/live uses the real one."""

import json
import os
import shutil
import sys
from pathlib import Path

import json5_document


def merge_patch(original, patch):
    if not isinstance(patch, dict):
        return patch
    merged_values = (original or {}) | {
        key: merge_patch((original or {}).get(key), value) for key, value in patch.items()
    }
    return {key: value for key, value in merged_values.items() if value is not None}


def patch_config(state_dir, patch):
    path = state_dir / "openclaw.json"
    config = json5_document.loads(source=path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(merge_patch(config, patch)))


def run_command(state_dir, arguments):
    """Return an error message, or None. The caller passes the stdin of `config patch` to `patch_config`."""
    match arguments:
        case ["config", "patch", "--stdin"]:
            pass
        case ["plugins", "install", source, "--force", "--accept-capabilities"]:
            shutil.copytree(source, state_dir / "extensions" / "clawback", dirs_exist_ok=True)
        case ["plugins", "uninstall", "clawback", "--force"]:
            shutil.rmtree(state_dir / "extensions" / "clawback")
            patch_config(state_dir, {"plugins": {"entries": {"clawback": {"enabled": False, "hooks": None}}}})
        case _:
            return "gateway closed (1006 abnormal closure)"
    return None


def main():
    state_dir = Path(os.environ["OPENCLAW_STATE_DIR"])
    try:
        if sys.argv[1] == "config":
            patch_config(state_dir, json.load(sys.stdin))
        return run_command(state_dir, sys.argv[1:])
    except PermissionError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
