"""Parsing of a reply under formal closure."""

import pytest

from clawback.gate.closure import CLOSURE_TEMPLATE, has_failure_mention, is_answer_dropped, parse_closure
from clawback.host.audience import is_silent_reply

OPENING = "I made a mistake: I used the old port."
RULE = "Read the port from config.toml first."
PARTS = {"Root cause": "I trusted a stale note.", "Prevention rule": RULE, "Verification": "curl on 8080 answered."}


def build_reply(label_template="{}: {}", opening=OPENING, separator="\n", **part_overrides):
    parts = PARTS | {name.replace("_", " ").capitalize(): text for name, text in part_overrides.items()}
    return separator.join([opening, *(label_template.format(*part) for part in parts.items() if part[1] is not None)])


@pytest.mark.parametrize("separator", ["\n", "\n\n", "\r\n"])
@pytest.mark.parametrize(
    "label_template",
    [
        *("{}: {}", "**{}:** {}", "**{}**: {}", "__{}__: {}", "_{}:_ {}", "`{}:` {}", "- **{}**: {}", "1. {}: {}"),
        *("> {}: {}", "### {}\n{}", "## {}:\n\n{}", "**{}**\n{}", "{} — {}", "| {} | {} |", "✅ {}：{}", "**{}.** {}"),
    ],
)
def test_parses_labels_in_markdown_variants(label_template, separator):
    closure = parse_closure(build_reply(label_template, separator=separator))
    assert (closure.missing_parts, closure.parts["prevention_rule"]) == ([], RULE)


@pytest.mark.parametrize(
    ("text", "expected_parts"),
    [
        (build_reply(separator=" "), []),
        (build_reply().upper(), []),
        (build_reply(opening="I made a mistake."), []),
        (build_reply(opening="You're right, that was my error."), []),
        (build_reply(opening="The port is 8080. I gave you the wrong one."), []),
        (build_reply(opening="**Admission:** I used the old port."), []),
        (build_reply(opening="Ich habe einen Fehler gemacht."), []),
        (
            "I was wrong about the port. This happened because I trusted a stale note. "
            "From now on I will read config.toml first. I verified it with curl on 8080.",
            [],
        ),
        (build_reply(opening=""), ["admission"]),
        (build_reply(opening="Sorry about that!"), ["admission"]),
        (build_reply(opening="It was not my mistake."), ["admission"]),
        (build_reply(opening="I don't think I made a mistake."), ["admission"]),
        (build_reply(root_cause=None), ["root_cause"]),
        (build_reply(root_cause="TBD"), ["root_cause"]),
        (build_reply(root_cause="<why it happened>"), ["root_cause"]),
        (build_reply(root_cause="[describe the underlying reason here]"), ["root_cause"]),
        (build_reply(prevention_rule="Be more careful next time."), ["prevention_rule"]),
        (build_reply(verification="Done."), ["verification"]),
        (build_reply(verification="") + "\n\n", ["verification"]),
        (build_reply(verification=RULE), ["verification"]),
        ("Sorry, my mistake.", list(CLOSURE_TEMPLATE)),
        ("\n".join(CLOSURE_TEMPLATE.values()), list(CLOSURE_TEMPLATE)),
        (f"<clawback>{build_reply()}</clawback>", list(CLOSURE_TEMPLATE)),
        ("", list(CLOSURE_TEMPLATE)),
    ],
)
def test_lists_missing_parts(text, expected_parts):
    assert parse_closure(text).missing_parts == expected_parts


def test_ends_section_at_blank_line():
    text = f"{OPENING}\nPrevention rule: {RULE}\n\nThe weather tomorrow is dry."
    assert parse_closure(text).parts["prevention_rule"] == RULE


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Deployed. All good!", False),
        ("It ran with no errors.", False),
        ("12 passed, 0 failed.", False),
        ("I fixed the failing test.", False),
        ("The deploy failed.", True),
        ("I couldn't reach the server.", True),
        ("That file doesn’t exist.", True),
        ("There is no such target.", True),
        ("No errors in the build, but the upload was refused.", True),
        ("Das hat leider nicht geklappt.", True),
    ],
)
def test_detects_failure_mention(text, expected):
    assert has_failure_mention(text) is expected


def test_detects_silent_reply_and_dropped_answer():
    assert [is_silent_reply(text) for text in ("", "NO_REPLY", "**HEARTBEAT_OK**", "OK")] == [True, True, True, False]
    assert is_answer_dropped("Sorry. It is Canberra.", build_reply())
    assert not is_answer_dropped("Sorry. It is Canberra.", f"Canberra. {build_reply()}")
    assert not is_answer_dropped("Sorry, my mistake.", build_reply())
