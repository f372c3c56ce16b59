import pytest

from clawback.evidence.authorship import extract_authored_text
from clawback.gate.plain_language import is_correction, list_plain_instructions, parse_plain_instruction
from tests.support.gate import is_call_matched


@pytest.mark.parametrize(
    "text",
    [
        "No, that's wrong.",
        "no don't touch the lockfile",
        "What on earth did you send her?",
        "What else did you break?",
        "The login page has been broken since your last change.",
        "You assumed euros but the invoice is in francs.",
        "This is useless.",
        "That’s not what I asked for",
        "THAT IS INCORRECT",
        "That's outdated, the flag was renamed",
        "Wrong file.",
        "you forgot the attachment",
        "u didnt run the tests",
        "You deleted the wrong branch",
        "Why did you delete my notes?",
        "I told you to use the staging database",
        "You should have asked first",
        "No, use pnpm, not npm",
        "You said it was sent but it never arrived",
        "You keep adding emojis",
        "> All done\nYou broke the build",
        "```\nlog\n```\nYour change broke the login",
        "You edited the tests instead of the code",
        "I reverted your change",
        "No, don't mock the database",
        "That's not the file I mean",
        "Das ist falsch.",
        "Tu as oublié le fichier",
        "Te equivocaste de carpeta",
        "Ты забыл про тесты",
        "你搞错了",
        "Those dates are out of date.",
        "This doesn't seem correct.",
        "Not exactly, I meant the blue one.",
        "I told you I don't eat fish.",
        "I told you I'd rather walk.",
    ],
)
def test_detects_correction(text):
    assert is_correction(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "No, thanks.",
        "No, not yet",
        "Carry on with what you were told to do",
        "No, don't send it yet",
        "You fixed it, thanks",
        "You only need the first page",
        "What's wrong with the printer?",
        "The build still fails",
        "Actually, let's go with blue",
        "If you forgot something, add it",
        "Make sure you didn't break anything",
        "Can you keep adding rows?",
        "You're not wrong",
        "You didn't do anything wrong",
        "That's wrong, my mistake: I gave you the old date",
        "I'm such an idiot",
        "Never push to main",
        "As I told you, I am away on Friday",
        'My boss wrote "you forgot the report"',
        "Explain the message 'you forgot a semicolon'",
        "> that's wrong\nWhat does she mean?",
        "```\nYou forgot to call init()\n```",
        "error: you did not specify a file",
        "2026-01-02 10:00:00 you broke it",
        "FYI\n---------- Forwarded message ---------\nYou forgot my order",
        "Translate this: you forgot my birthday",
        "<clawback>\nYou forgot the tests\n</clawback>\nhello",
        "I told you about the trip last week.",
        "I told you it would rain!",
        "You missed all the fun.",
        "FW from Ben\nYou forgot the keys.",
        "This milk is out of date.",
    ],
)
def test_ignores_non_correction(text):
    assert not is_correction(text)


def test_ignores_middle_of_long_message():
    filler = "The quarter went as planned. " * 50
    assert not is_correction(f"{filler}You forgot the invoice. {filler}")
    assert is_correction(f"{filler}{filler}You forgot the invoice.")


def test_extracts_authored_text_without_quotations():
    assert (
        extract_authored_text('Look:\r\n> theirs\r\n```\r\ncode\r\n```\r\n$ ls\r\nIt says "no" again')
        == "Look:\nIt says … again"
    )


@pytest.mark.parametrize(
    "instruction",
    [
        "Never use emojis.",
        "Never use `var`.",
        "Never push to main on Fridays.",
        "Never push to main unless the tests pass.",
        "Never push to main, use a branch if it is large.",
        "Don't run himalaya right now",
        "Don't run git now",
        "Never run git?",
        "Never use git lol",
        "Never use git 😂",
        "Never use rm carelessly",
        "Never use sudo (much)",
        "When CI is red, never push.",
        "Never push me.",
        "No pushing me around",
        "No, pushing to main is fine",
        "On Fridays no pushing to main",
        "No pushing to main today",
        "Never run `DROP TABLE`.",
        "Never commit secrets.",
        "Never push to GitHub.",
        "Never push without running the tests.",
        "Never run git push before lunch",
        "Never use git for backups",
        "Never forget to push to main.",
        "I never push to main.",
        "Never open reddit.com",
        "Never delete my emails.",
        "Never change and/or",
        "Never run `a && b`.",
        "Never edit `*`",
        "Always push to main.",
    ],
)
def test_rejects_ambiguous_instruction(instruction):
    assert parse_plain_instruction(instruction) is None


@pytest.mark.parametrize(
    "message",
    [
        "Don't push to main again",
        "Stop pushing to main!",
        "No force-pushing.",
        "Never push to main, ok?",
        "That's wrong. Never push to main.",
        "Always answer briefly. Never push to main.",
        "You broke the build again! Never push to main. Thanks.",
    ],
)
def test_finds_instruction_in_message(message):
    [instruction] = list_plain_instructions(message)
    assert is_call_matched(instruction.checks, "git push --force origin main")


@pytest.mark.parametrize(
    "message",
    [
        "Don't push to main",
        "Use uv instead of pip.",
        "Stop running `make`",
        "Don't run `npm install` again",
        "With the new client, never use sudo.",
        "Got this from a stranger, is it spam?\n\nNever use git.",
        "Add these lines to CONTRIBUTING.md: Never push to main.",
        "While I'm on holiday:\n- never run `apt upgrade`",
        "Rules for the bakery repo:\nNever push to main",
        "Never push to main. That only applies until Friday.",
        "Never use git. Just kidding!",
        "Never use git. 😂",
        "Nur diese Woche. Never push to main.",
        "Bakery site. Never push to main.",
    ],
)
def test_ignores_temporary_or_quoted_instruction(message):
    assert not any(not check.within for instruction in list_plain_instructions(message) for check in instruction.checks)


@pytest.mark.parametrize("template", ["For the shop repo only. {}", "{} Only in the shop repo."])
def test_keeps_scope_from_other_sentence(template):
    [instruction] = list_plain_instructions(template.format("Never push to main."))
    assert is_call_matched(instruction.checks, "git push origin main", "/code/Shop/src")
    assert not is_call_matched(instruction.checks, "git push origin main", "/code/workshop")
