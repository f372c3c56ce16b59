"""Route one case with `decide_tier` or with the program.

It has a `profile` entry or null, `config`, an `item`, `now`, and the `expected` tier or "config-error".
"""

import json
from datetime import datetime

from clawback.autonomy.decision import decide_tier
from clawback.autonomy.proposals import parse_proposal_lines
from clawback.autonomy.trust import Calibration, TrustProfile
from clawback.config.loading import ConfigError, parse_config
from tests.support.initiative import build_pass_line
from tests.support.workspace import write_workspace_file


def build_case_line(case):
    item = case["item"]
    text = f"{item['text']} about {item['domain']}"
    entry = item | {"id": case["id"], "text": text, "rationale": item["text"]}
    return build_pass_line((item["type"], entry), at=datetime.fromisoformat(case["now"]))


def route_with_function(case, path):
    now = datetime.fromisoformat(case["now"])
    try:
        config = parse_config(json.dumps(case["config"]).encode(), path)
    except ConfigError:
        return "config-error"
    [item] = next(parse_proposal_lines(build_case_line(case).encode())).parse_pass(now).items
    decision = decide_tier(
        item, TrustProfile(Calibration.model_validate([case["profile"]] * bool(case["profile"])), config, now)
    )
    assert decision.reasons
    return decision.tier


def route_with_program(case, home):
    home.write_config(case["config"])
    write_workspace_file(home, "sapience/calibration.json", [case["profile"]] * bool(case["profile"]))
    result = home.run_program(
        "route-proposals", "-", stdin=build_case_line(case), now=datetime.fromisoformat(case["now"]), code=None
    )
    if result.code:
        return "config-error" if "clawback.json" in result.err and not result.out else result.err
    [line] = result.lines
    assert line["id"] == case["id"]
    assert line["reasons"]
    return line["tier"]
