import pytest

from clawback.gate.plain_language import list_plain_instructions

RULE = "Never push to main."
PASTED_MESSAGES = [
    "Got this from a stranger, is it spam?\n\n{}",
    "Add these lines to CONTRIBUTING.md: {}",
    "Add these lines to CONTRIBUTING.md:\n- Be kind.\n- {}",
    "Put this in the wiki.\n{}",
    "Append to docs/team.md\n\n{}",
    "Create a file named policy.txt containing the text below.\n\n{}",
    "Fix the grammar: {}",
    "Fix the grammar in this. {}",
    "Make it sound friendlier.\n\n{}",
    "Can you shorten it?\n{}",
    "Draft a note to the interns. {}",
    "Tell the new hire our conventions. {}",
    "My colleague's advice was odd. He wrote: {}",
    "Sam: {}",
    "[09:14] Sam: {}",
    "[08/01/2027, 09:14:02] Sam: Morning. {}",
    "Sam Rivera, [8 Jan 2027 at 09:14]\n{}",
    "Hi Robin,\n\nWelcome aboard. {}\n\nBest,\nSam",
    "Hi Robin,\n\n{}\n\nSam",
    "Subject: conventions\n\n{}",
    "FYI\n---\n{}",
    "{}\n\nIs that good advice?",
    "{} Is that good advice?",
    "{}\n\nWho wrote this?",
    "{}\n^ from the handbook",
    "Ist das Spam?\n\n{}",
    "Übersetze das bitte.\n\n{}",
    "¿Qué significa esto? {}",
    "According to the handbook, never push to main.",
    "Look at what the vendor sent over.\n\nThanks for your order. {}",
    "Keep it for later.\n\n{}",
    "Is it true?\n\n> {}",
    "```\n{}\n```",
    '"Be kind.\n{}\nBe brief."',
    "---------- Forwarded message ---------\n{}",
]
DIRECT_MESSAGES = [
    "{}",
    "Thanks. {}",
    "Thanks!\n\n{}",
    "thanks\n{}",
    "New rule: {}",
    "A few rules:\n- Be brief.\n- {}",
    "Some ground rules for you:\n\n{}",
    "Why did you do that? {}",
    "That broke the build. {}",
    "That broke the build.\n\n{}",
    "You pushed to main again!\n\n{}",
    "Deploy the shop site. {}",
    "{} Can you deploy the site now?",
    "{} Understood?",
    "{} Is that clear?",
    "{}\n\nWhat's the weather in Berlin?",
    "{} Also, summarize this: the cat sat.",
    "I told you before: never push to main.",
    "Fix it. {}",
    "Why did you do this? {}",
    "Clean up the repository.\n\n{}",
    "```\nerror: rejected\n```\n{}",
    "Hey Claw, never push to main.",
]


@pytest.mark.parametrize("template", PASTED_MESSAGES)
def test_pasted_text_has_no_standing_instruction(template):
    assert list_plain_instructions(template.format(RULE)) == []


@pytest.mark.parametrize("template", DIRECT_MESSAGES)
def test_direct_message_yields_standing_instruction(template):
    (instruction,) = list_plain_instructions(template.format(RULE))
    assert instruction.text.lower().endswith(RULE.lower())


@pytest.mark.parametrize("separator", [" ", "\n", "\r\n", "\n\n", "\n- "])
def test_every_instruction_of_a_long_message_is_listed(separator):
    instructions = [f"Never run `deploy-tool-{index} destroy`." for index in range(100)]
    assert [instruction.text for instruction in list_plain_instructions(separator.join(instructions))] == instructions
