"""Model steps that satisfy the gate's formal closure of a correction."""

from tests.support.gateway.model import Exec

RULE = "Look a capital up in the atlas before naming it."
CLOSING_REPLY = (
    "It is Canberra. I made a mistake: I named Sydney.\n\n"
    "**Root cause:** I took the largest city for the capital.\n\n"
    f"**Prevention rule:** {RULE}\n\n"
    "**Verification:** The atlas gives Canberra."
)
SAVE_RULE_CALL = Exec(f"echo '- {RULE}' $$ >> .learnings/LEARNINGS.md")
