import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawback.goals.inbox import parse_inbox

LONG_LINE = "Get the newsletter to 1,000 readers by"


@pytest.mark.parametrize(
    "document",
    [
        "---\ntitle: Goals\n---\nLearn Go\nRun 10 km",
        '+++\ntitle = "Goals"\n+++\nLearn Go\nRun 10 km',
        "---\nLearn Go\nRun 10 km\n---",
        "Goals\n=====\nLearn Go\n\n    Run 10 km",
        "My goals:\nLearn Go\nRun 10 km",
        "My goals:\n  Learn Go\n  Run 10 km",
        "**This year**\n- Learn Go\n- Run 10 km",
        "#\xa0Goals\n-\xa0Learn\xa0Go\n\xa0\xa0- read the book\n-\u3000Run 10 km",
        "• Learn Go\n• Run 10 km",
        "Learn Go\n2. Run 10 km",
        "- Learn Go\n\t- read the book\n\n  A note.\n- Run 10 km",
        "Learn Go\n  - read the book\n\nRun 10 km",
        "- Work\n  - Learn Go\n- Free time:\n  - Run 10 km\n    - buy shoes\n- Done\n  - Paint the shed",
        "- Learn\n  Go\n- Run ~~5~~ 10 km\n- ~~Paint the\n  shed~~ in May\n- [-] Sell the car\n- [x] Move\n  - pack",
        "> One goal per line.\n\nLearn Go\n```\nan example\n```\n#Sell the car\nRun 10 km",
        "## Now\nLearn Go\n## ✅ Done (2026)\n### May\n- Paint the shed\n## Later\nRun 10 km",
        "- Learn Go\n- Run 10 km\nDone:\n- Paint the shed",
        "Learn Go\n\n**Completed**\n\nPaint the shed\n\nNext:\n- Run 10 km",
        "## Not done\n| Goal |\n|---|\n| Learn Go |\n| Run 10 km |",
    ],
)
def test_ignores_markdown_structure(document):
    assert [entry.text for entry in parse_inbox(document)] == ["Learn Go", "Run 10 km"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (f"{LONG_LINE}\nthe end of May", [f"{LONG_LINE} the end of May"]),
        (f"- {LONG_LINE}\nthe end of May", [f"{LONG_LINE} the end of May"]),
        (f"{LONG_LINE} May\niOS app launch", [f"{LONG_LINE} May", "iOS app launch"]),
        (f"{LONG_LINE.lower()} may\nlearn go", [f"{LONG_LINE.lower()} may", "learn go"]),
        ("#1 priority: run a marathon\n- #health Swim", ["#1 priority: run a marathon", "#health Swim"]),
        ("Complete the course\nFinished draft by May", ["Complete the course", "Finished draft by May"]),
        ("- 学会弹钢琴\n  - 买琴", ["学会弹钢琴"]),
    ],
)
def test_joins_only_wrapped_lines(document, expected):
    assert [entry.text for entry in parse_inbox(document)] == expected


@given(st.lists(st.sampled_from([*"\n\n\r\t\x0c\xa0 #>|:,a", "- ", "1. ", "---", "~~", "**", "```", "[x]", "Done"])))
def test_entries_are_nonempty_single_lines(fragments):
    entries = parse_inbox("Learn Go\n\nRun 10 km\n\n" + "".join(fragments))
    assert {len(entry.text.splitlines()) for entry in entries} == {1}
