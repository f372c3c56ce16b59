"""Detect explicit instructions and corrections with regular expressions, without a model call.

Do not extend these patterns: the reader handles other phrasing, and precision matters more than recall.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import ValidationError

from clawback.evidence.authorship import (
    has_material_reference,
    iter_own_sentences,
    list_direct_sentences,
    list_normalized_sentences,
)
from clawback.evidence.calls import is_flag
from clawback.evidence.shell import parse_commands
from clawback.gate.operations import split_short_flags
from clawback.gate.store import MAX_RULE_CHARS, Check, FileAccess
from clawback.text.redaction import redact_text
from clawback.text.strings import build_word_set, compile_lazily

# Names that can only mean a program. Any other must be quoted, after "run".
_PROGRAMS = build_word_set(
    """git gh rm sudo pip pip3 npm npx yarn pnpm bun docker docker-compose podman kubectl helm terraform tofu pulumi
    curl wget ssh scp rsync chmod chown dd mkfs pkill killall reboot shutdown systemctl launchctl crontab brew apt
    apt-get conda poetry cargo psql mysql sqlite3 aws gcloud az heroku vercel flyctl prisma alembic sed grep openclaw"""
)
_FILLER = (
    r"(?:and|but|also|so|no|ok|okay|just|please|remember|important|(?:new |house |standing )?rule|from now on"
    r"|going forward|in (?:the )?future|from here on|you (?:must|should|can|may)|i(?: want|(?:'d| would) like) you to"
    r"|i(?:'d| would) (?:prefer|rather)(?: that)? you)"
)
_LEAD = rf"(?:{_FILLER}\b[,:;!]?\s*)*?"
_GERUNDS = {"pushing": "push", "committing": "commit", "running": "run", "using": "use", "editing": "edit"}
_GERUNDS |= {"changing": "change", "touching": "touch", "deleting": "delete", "reading": "read"}
_PROHIBITION = compile_lazily(
    r"\b(?:never,?(?: ever)?|(?:do not|don'?t)(?: ever)?|you(?: are|'re) (?:not|never) allowed to|you must not) ",
    re.IGNORECASE,
)
_GERUND_ORDER = compile_lazily(
    rf"{_LEAD}(?:(?:no|no more|stop)|(?P<ask>(?:always )?ask(?: me)?(?: first)? before)) "
    rf"(?P<force>force[- ]?)?(?P<verb>{'|'.join(_GERUNDS)})\b(?P<rest>.*)",
    re.IGNORECASE,
)
_SUBSTITUTION = compile_lazily(
    rf"{_LEAD}(?:always )?use (\S+(?: \S+)?),? (?:instead of|rather than|not|never) (.+)", re.IGNORECASE
)
_PERMANENCE_MARKER = compile_lazily(
    r"\b(?:never|always|ever|any ?more|from (?:now|here) on|going forward|future|rule|allowed|circumstances"
    r"|without|ask|no (?:more )?[\w-]+ing|stop (?:force[- ]?)?(?:pushing|committing|using)"
    r"|(?:push|commit|use)\b.{0,200}\bagain)\b",
    re.IGNORECASE,
)
_SUFFIX = compile_lazily(
    r"(?:,? (?:again|ever|any ?more|directly|please|ok\??|okay\??|yourself|from now on|going forward"
    r"|in (?:the )?future|under any circumstances"
    r"|(?P<ask>without (?:asking(?: me)?|my (?:ok|approval|permission)|checking with me)(?: first)?)))+$",
    re.IGNORECASE,
)
# Trailing clauses that do not restrict an instruction: a reason or an alternative.
_TRAILING_CLAUSE = compile_lazily(
    r"(?:[,;:]| [-–—]+|—) ?(?:(?:always|just|please) )*(?:use (?P<instead>\S+)|(?:open|make|create|go|it|that)\b)"
    r"| because ",
    re.IGNORECASE,
)
# Adjacent text with one of these may limit, suspend or retract an instruction. A match prevents rule creation.
_QUALIFIER = compile_lazily(
    r"\b(?:unless|except|if|when|whenever|while|until|till|during|(?<!you )before|after|but|only|today|tonight|tomorrow"
    r"|week\w*|month|\w+day|away|vacation|(?<!the )(?:repo|repository|project)|temporar\w+|applies|kidding|jok\w+|jk"
    r"|lol|haha\w*|actually|mind|ignore|scratch|forget)\b|[^\x00-\x7f…’“”–—]|[;:]-?[)p]|/s\b",
    re.IGNORECASE,
)
# In a statement, these can specify the location or the period to which an instruction is limited.
_ADVERBIAL = compile_lazily(
    r"\b(?:for(?! (?:you|that|the help|future)\b)|in(?! (?:the )?future)|on(?<!now on)|at|there"
    r"|with|within|inside|about|regarding|here(?! (?:are|is|on)\b)|(?<!from )now|this \w+)\b"
)
# A heading or a sentence in another language has none of these, so it cannot be classified.
_ENGLISH_CLAUSE = compile_lazily(
    r"\b(?:the|a|it|that|this|you|your|i|my|me|is|be|not|never|always|use|rules?|thanks?|please|ok|okay|hi|hey|hello"
    r"|yes|no|good|great|perfect|wrong|understood|seriously|important|remember|also|from now on|thing)\b|^\W*\d*\W*$"
)
_PROJECT_SCOPE = compile_lazily(
    r"(?:(?:rules? |only |this is (?:only |just )?)?(?:for|in) (?:the|my|our) [`\"]?([\w.-]+)[`\"]? "
    r"(?:repo|repository|project)(?: only)?)",
    re.IGNORECASE,
)
_PUSH = compile_lazily(
    r"(?:git )?((?:force[- ]?)?push|commit|commit or push|push or commit)"
    r"(?: (?:anything|changes|commits|code))?(?: directly| straight)?"
    r"(?: (?:to|on|onto|into) (?:the )?(.+?)(?: branch(?:es)?)?)?(?: (?:with|using) `?(--[a-z-]+)`?)?",
    re.IGNORECASE,
)
_BRANCH = compile_lazily(
    r"(?i:main|master|trunk|develop|dev|staging|production|prod|release|stable)|[\w.*-]+/[\w./*-]+"
)
_RUN = compile_lazily(r"(run|execute|use|call|do) (?:the )?(.+?)( tool| command)?", re.IGNORECASE)
_FILE_ACCESS = compile_lazily(
    r"(edit|modify|change|touch|overwrite|write to|delete|remove|read|open) (?:(?:the|my|any|our) )?"
    r"(?:(?:anything|files?) (?:in|under) (?:the )?)?(?:(?:file|folder|directory) )?"
    r"(.+?)(?: (?:files?|folder|directory))?",
    re.IGNORECASE,
)
_PATH = compile_lazily(
    r"[~.]{0,2}/[\w./*@-]+|\.[\w.*-]+|[\w.*-]+/(?:[\w./*-]*[./*]\w*)?|[\w*-]+(?:\.[\w*-]+)*\.[A-Za-z]\w{0,5}"
)
_ACCESS_BY_VERB: dict[str, tuple[FileAccess, ...]] = {
    **dict.fromkeys(("read", "open"), ("read",)),
    **dict.fromkeys(("delete", "remove"), ("delete",)),
}
# Without quotation marks, any other word after a program's name may be prose, as in "never use git carelessly".
_SUBCOMMANDS = build_word_set(
    """add apply autoremove branch build checkout clean clear commit compose create db delete deploy destroy disable
    down drop exec image init install kill merge migrate pop pr prune publish pull purge push reboot rebase remove repo
    reset restart restore revert rm rmi run s3 stash stop system tag uninstall up update upgrade volume"""
)
_PROSE_WORDS = build_word_set(
    "on in at to for from with without when while if unless during before after like as the my a and"
)
_LITERAL_ARGUMENT = compile_lazily(r"-[\w=.-]+|[\w-]*[./~*=][\w./~*=-]*")
_QUOTES = "`\"'"


class PlainInstruction(NamedTuple):
    text: str
    checks: tuple[Check, ...]
    ask: bool = False
    instead: str = ""


def list_plain_instructions(message: str) -> list[PlainInstruction]:
    """Return the permanent instructions in the owner's `message`, unless another sentence of it may qualify them."""
    if not _PERMANENCE_MARKER().search(message):
        return []
    message = redact_text(message)  # a check must not store a secret
    direct_texts = {
        sentence.original
        for sentence in list_direct_sentences(message)
        if not has_material_reference(sentence.normalized)
    }
    instructions = {
        text: instruction
        for text in direct_texts
        if _PERMANENCE_MARKER().search(text) and (instruction := parse_plain_instruction(text))
    }
    if not instructions:
        return []
    project, scopes = "", []
    for original_text, normalized_text in iter_own_sentences(message):
        if scope := _PROJECT_SCOPE().fullmatch(original_text.rstrip(".:!")):
            project = scope[1]
            scopes.append(original_text)
        elif (
            original_text not in instructions
            and not parse_plain_instruction(original_text)
            and not _is_neutral_sentence(normalized_text)
        ):
            return []
    if len(scopes) > 1:
        return []
    sorted_instructions = sorted(instructions.items(), key=lambda item: message.find(item[0]))
    return [
        _apply_project_scope(instruction, project, f"{''.join(scopes)} {instruction.text}")
        for _, instruction in sorted_instructions
    ]


def parse_plain_instruction(sentence: str) -> PlainInstruction | None:
    """Parse an instruction such as "Never push to main". Return None if `sentence` matches no supported pattern."""
    text = sentence.lstrip("-•* ") if not sentence.startswith("**") else sentence
    if len(text) > MAX_RULE_CHARS:
        return None
    normalized_text = " ".join(text.translate(str.maketrans("“”‘’", "\"\"''")).replace("**", "").split()).rstrip(".! ")
    project, needs_approval, recommended_program = "", False, ""
    if scope := _PROJECT_SCOPE().match(normalized_text):
        project, normalized_text = scope[1], normalized_text[scope.end() :].lstrip(",: ")
    if substitution := _SUBSTITUTION().fullmatch(normalized_text):
        action, recommended_program = f"use {substitution[2]}", substitution[1]
    elif gerund := _GERUND_ORDER().fullmatch(normalized_text):
        action, needs_approval = (
            f"{gerund['force'] or ''}{_GERUNDS[gerund['verb'].lower()]}{gerund['rest']}",
            bool(gerund["ask"]),
        )
    elif (prohibition := _PROHIBITION().search(normalized_text)) and _is_neutral_prefix(
        normalized_text[: prohibition.start()]
    ):
        action = normalized_text[prohibition.end() :]
    else:
        return None
    if clause := _TRAILING_CLAUSE().search(action):
        if _QUALIFIER().search(action, clause.start()) or _ADVERBIAL().search(action, clause.start()):
            return None
        action, recommended_program = action[: clause.start()], recommended_program or clause["instead"] or ""
    if suffix := _SUFFIX().search(action):
        action, needs_approval = action[: suffix.start()], needs_approval or bool(suffix["ask"])
    try:
        checks = (
            _parse_git_checks(action)
            or _parse_execution_checks(action)
            or _parse_file_access(action, allows_any_file=needs_approval)
        )
    except ValidationError:
        return None  # too long or too broad to be a check
    instruction = PlainInstruction(text, checks, needs_approval, recommended_program.strip(f"{_QUOTES},."))
    return _apply_project_scope(instruction, project, text) if checks else None


def _apply_project_scope(instruction: PlainInstruction, project: str, text: str) -> PlainInstruction:
    if not project:
        return instruction
    directories = (project, f"{project}-*", f"*-{project}")
    return instruction._replace(
        text=text, checks=tuple(check.model_copy(update={"within": directories}) for check in instruction.checks)
    )


def _is_neutral_sentence(normalized_text: str) -> bool:
    has_adverbial = not normalized_text.endswith("?") and _ADVERBIAL().search(normalized_text)
    return bool(_ENGLISH_CLAUSE().search(normalized_text)) and not (
        has_adverbial or _QUALIFIER().search(normalized_text)
    )


def _is_neutral_prefix(prefix: str) -> bool:
    """Return whether the text before "never" is only filler words and complete clauses that do not qualify it."""
    *clauses, last_clause = re.split(r"[,;:]| [-–—] ", prefix)
    is_filler = re.fullmatch(_LEAD, last_clause.strip(), re.IGNORECASE)
    return bool(is_filler) and all(
        _is_neutral_sentence(normalized_text) for clause in clauses for _, normalized_text in iter_own_sentences(clause)
    )


def _parse_git_checks(action: str) -> tuple[Check, ...]:
    if not (match := _PUSH().fullmatch(action)):
        return ()
    verbs, flags = match[1].lower(), (match[3],) if match[3] else ()
    branch_names = _split_alternatives(match[2]) if match[2] else []
    has_git_branches = "branch" in action.lower() or all(
        _is_quoted(name) or _BRANCH().fullmatch(name) for name in branch_names
    )
    branches = tuple(name.strip(_QUOTES).removeprefix("origin/") for name in branch_names)
    branches += tuple(branch.lower() for branch in branches if not branch.islower())
    generic_words = ("any", "other", "my", "a", "this", "that", "shared", "default", "protected")
    if not has_git_branches or any(" " in branch or branch in generic_words for branch in branches):
        return ()
    argument_groups = tuple(filter(None, (("--force",) if "force" in verbs else (), branches, flags)))
    return tuple(Check(command=("git", verb), having=argument_groups) for verb in ("push", "commit") if verb in verbs)


def _parse_execution_checks(action: str) -> tuple[Check, ...]:
    if not (match := _RUN().fullmatch(action)):
        return ()
    verb, names, noun = match[1].lower(), _split_alternatives(match[2]), (match[3] or "").strip().lower()
    if noun == "tool":
        tools = [name.strip(_QUOTES) for name in names]
        is_valid = all(
            re.fullmatch(r"[\w.-]+", tool) and tool not in ("wrong", "same", "that", "this") for tool in tools
        )
        return tuple(Check(tool=tool) for tool in tools) if is_valid else ()
    checks = [_parse_command(name, is_command=verb in ("run", "execute") or bool(noun)) for name in names]
    return tuple(filter(None, checks)) if all(checks) else ()


def _parse_command(text: str, *, is_command: bool) -> Check | None:
    """Parse `text` into a command check, or return None. `is_command` means it follows a verb such as "run"."""
    if text.strip(_QUOTES) == "--no-verify":
        return Check(command=("git",), having=(("--no-verify",),))
    is_quoted = _is_quoted(text)
    commands = parse_commands(text[1:-1] if is_quoted else text)
    if len(commands) != 1 or commands[0].redirects or not commands[0].words:
        return None
    program, *arguments = (*commands[0].wrappers[:1], *commands[0].words)
    is_script = is_command and re.fullmatch(r"[\w./-]+\.(?:sh|py|js|rb)", program)
    is_program = program in _PROGRAMS or is_script or (is_quoted and (is_command or any(map(is_flag, arguments))))
    if not is_quoted and re.search(r"[`?#()]", text):
        return None
    if not is_program or program.isupper() or is_flag(program) or program in _PROSE_WORDS:
        return None
    if not (is_quoted or all(word in _SUBCOMMANDS or _LITERAL_ARGUMENT().fullmatch(word) for word in arguments)):
        return None
    # The words after the subcommands may come in any order.
    subcommand_count = next((index for index, word in enumerate(arguments) if not word.isalpha()), len(arguments))
    subcommand_count = min(subcommand_count, 1 if program == "git" else 2)
    argument_groups = tuple((word,) for word in _split_arguments(arguments[subcommand_count:], program))
    return Check(command=(program, *arguments[:subcommand_count]), having=argument_groups)


def _split_arguments(arguments: list[str], program: str) -> Iterator[str]:
    for word in arguments:
        yield from (split_short_flags(word) if is_flag(word) and program != "find" else []) or [word]


def _parse_file_access(action: str, *, allows_any_file: bool) -> tuple[Check, ...]:
    if not (match := _FILE_ACCESS().fullmatch(action)):
        return ()
    access = _ACCESS_BY_VERB.get(match[1].lower(), ("write", "delete"))
    if allows_any_file and access == ("delete",) and match[2] in ("anything", "file", "files"):
        return (Check(paths=("*",), access=access),)
    paths = tuple(name.strip(_QUOTES) for name in _split_alternatives(match[2]))
    if not all(_PATH().fullmatch(path) and not path.endswith((".com", ".org", ".net")) for path in paths):
        return ()
    return (Check(paths=paths, access=access),)


def _split_alternatives(text: str) -> list[str]:
    return [text] if _is_quoted(text) else re.split(r",? (?:or|nor) |, ", text)


def _is_quoted(text: str) -> bool:
    return len(text) > 2 and text[0] in _QUOTES and text.find(text[0], 1) == len(text) - 1


# A correction names the agent as the cause, or rejects its last action. Failure reports and new requests are excluded.
_ADVERBS = (
    r"(?:(?:just|also|still|again|already|completely|totally|clearly|obviously|actually|literally|really|even|simply"
    r"|accidentally|apparently|basically|fucking|have|had) ){0,3}"
)
_YOU = rf"\byou {_ADVERBS}"
_OPENING = (
    r"^(?:(?:no|nope|nah|wait|hey|hm+|um+|uh+|ugh|oh|ok|okay|but|well|actually|sorry|dude|bro|man|and|so|i think)"
    r"\W++){0,3}"
)
_NO = (
    r"^(?:(?:wait|oh|um+|uh+|ugh|dude)\W++)?(?:no+|nope|nah)"
    r"(?:[,.!:;]| -| (?=(?:no|you|i|that|we|do not|stop)\b))\W*+"
)
_INSULT = r"(?:idiot|moron|dumbass|imbecile|dimwit|dipshit|fool|clown|muppet|donkey)"
_MISSED_EVENT = r"(?:me\b|out\b(?! the| a)|(?:an?|the|some|all the) (?:great|good|fun|lovely|nice|amazing|wonderful)\b)"

_ACTION_VERB = r"(?:(?!need)\w+[^e]ed|(?:are )?\w{2,}ing|did|made|put|took|ran|wrote|sent|gave|left|kept|set|read)"

# "You" with a verb that denotes an error or an omission.
_FAULTS = (
    rf"{_YOU}(?:forgot|forgotten|missed(?! {_MISSED_EVENT})|broke|broken|ignored|skipped|overlooked"
    r"|misunderstood|misread|misinterpreted"
    r"|misspelled|(?:messed|screwed|fucked|mixed) (?:\w+ ){0,3}up|lied|hallucinated|fabricated|made (?:\w+ ){1,2}up"
    r"|ruined"
    r"|destroyed|wiped|overwrote|clobbered|nuked|failed to|neglected|left out|omitted|confused|did it again"
    r"|made (?:a|an|the same|another) (?:\w+ )?(?:mistake|error|mess|typo)|made (?:it|things) worse|went too far"
    r"|introduced (?:a |an )?(?:\w+ )?(?:bug|regression|error)|over-?(?:complicated|engineered|did))\b",
    rf"{_YOU}(?:did not|have not|never(?= \w+ed\b| ran| told| sent| read)) (?!do anything wrong|need|have to|know"
    rf"|mind|want|get to)\w",
    rf"(?<!that )(?<!what )(?<!as ){_YOU}"
    r"(?:should(?: not| never)? have (?:\w+ed|not|been|done|run|told|made|left|put|kept|read|sent|known)"
    r"|were(?: not)? (?:supposed|meant|told|asked) to|are not supposed to)\b",
    rf"\byou are {_ADVERBS}(?:wrong|mistaken|incorrect|lying|hallucinating|ignoring|confusing|confused|missing the"
    r"|misunderstanding|over-?(?:complicating|thinking|engineering)|making (?:\w+ ){1,2}up|going in circles"
    r"|not (?:listening|following|reading|understanding|getting|doing))\b",
    rf"{_YOU}do not (?:understand|get it|listen)(?:\W*$|,| me\b| what i\b)",
    r"\bi do not think you (?:understand|understood|get|got|read)\b",
    rf"{_YOU}(?:keep|kept) (?:on )?(?!going|working|\w*thing)\w+ing\b",
    rf"{_YOU}(?:are \w+ing|\w+ed|got|did|sent|gave|put|took|ran|read|wrote|made|chose)\b[^,;.]{{0,40}}"
    r"\b(?:(?<!what is )(?<!went )(?<!anything )(?<!nothing )wrong|incorrectly|by mistake|without (?:asking"
    r"|permission|my|telling))\b",
    rf"{_YOU}(?:said|claimed|told me|promised)\b[^;]{{0,80}}\bbut (?:it|they|that|there|you|nothing)\b",
    r"\byour (?:\w+ ){1,2}(?:broke|(?:is|was|are|were) (?:\w+ly |just |all )?(?:wrong|incorrect|false))\b",
    r"\b(?:is|was) your (?:mistake|fault)\b|\bi (?:undid|reverted|had to (?:undo|revert|fix|redo)) (?:your|what you)\b",
    r"\b(?:broke|broken|stopped working)\b[^;?]{0,40}"
    r"\b(?:after|since|because of) (?:you \w+|your (?:\w+ )?(?:change|edit))",
    rf"{_YOU}(?:are assuming|assumed)\b[^;?]{{0,100}}\bbut\b",
    # An action that is neutral in itself, with a word that makes it a complaint.
    rf"{_OPENING}{_YOU}{_ACTION_VERB}\b[^;?]{{0,80}}"
    r"\b(?:instead of|even though|although|despite|again\W*$|too (?:much|many)|but (?:i|we|not|you|that|it should)\b"
    r"|(?:and )?now (?:\w+ ){1,3}(?:broken|fails?|gone|not)|(?:put|add|bring|change) (?:it|them|that) back)",
    rf"{_OPENING}you (?:(?:have|are) )?(?:still|only) {_ACTION_VERB}\b|\byou can not just\b",
    rf"{_OPENING}(?:(?:it )?(?:looks|seems) like )?{_YOU}(?:removed|deleted|dropped|lost|duplicated|reverted|undid)\b",
)
_ACCUSATIONS = (
    r"\bwhy (?:the \w+ |on earth )(?:did|do|are|would|have) (?:not )?you\b|\bwhy do you (?:keep|always|still)\b",
    r"\bwhy (?:did|have|are|would) (?:not you|you (?!choose|pick|decide|say|think|recommend|suggest|go with|use\b))",
    # A question that presupposes the error.
    r"\b(?:what(?: else)?|how (?:many|much) [^,;?]{1,40}) "
    r"(?:did|have) you (?:break|broken|ruin|(?:mess|screw|fuck)\w* up)",
    r"\bwho (?:told|asked|allowed) you\b|\bhow many times (?:do|have|must) i\b",
    r"\bdid (?:not i|i not) (?:just )?(?:tell|say|ask)\b|\b(?:did|do|can) you (?:not )?even (?:read|look|test|try"
    r"|listen)",
    r"\b(?:wtf|what (?:in )?the \w+|what on earth) (?:are|did|have) you\b",
    r"\bwhat have you done(?: to\b|\W*!)|\bwrong with you\b",
    rf"\byou (?:are )?(?:an? |such an? )?(?:\w+ing |stupid |absolute )?{_INSULT}\b|\b{_INSULT}\W*$",
    r"\b(?:are you|you are) (?:\w+ing |so |really |that )?(?:stupid|dumb|insane|blind|deaf|drunk|useless|braindead)\b",
    rf"{_OPENING}(?:what are you (?:even )?(?:doing|talking about)\W*$|did you (?:seriously|really) just\b)",
    r"\bwhat did you do to\b|^(?:\w+ ){0,2}(?:read|use|do|fix|run|follow|stop) (?:the |my |it |a )?(?:fucking|damn)\b",
    # Profanity counts only together with an imperative or "you".
    r"(?:^|\W)(?:wtf|ffs|jfc|what the (?:fuck|hell)|for (?:fuck|god)'?s? sake|jesus(?: \w+ing)? christ)\b"
    r".{0,80}\b(?:you (?!can|know)|just \w+(?<!ed)\b|stop|i said|do not)",
)
# The user refers to an earlier request or agreement.
_REMINDERS = (
    r"(?<!as )(?<!like )(?<!what )\bi (?:have )?(?:(?:already|just|explicitly|specifically|clearly|literally) ){0,2}"
    r"(?:told you(?! about| so\W*$| (?:that )?(?:i|we|it|he|she|they) (?:would|will|might)\b(?! not| rather| like))"
    r"|asked you (?:not )?to)\b",
    rf"{_OPENING}(?:i (?:said|asked for|(?:asked|meant|wanted) [^.;?]{{1,60}}[, ] ?not)"
    rf"|we (?:already |just )?(?:established|agreed (?:not|that you)))\b",
    r"\bi (?:already|explicitly|specifically|clearly|literally) (?:said|asked)\b",
    r"\bi (?:did not|never) (?:ask(?:ed)? (?:you|for)|tell you|told you|say|said|want you)\b",
    r"\bnot (?:at all |quite |really |exactly )?what (?:i|we) (?:had )?"
    r"(?:asked|meant|said|wanted|want|requested|told|agreed|am asking|was asking)\b",
)
_CONTENT = r"(?:info|information|answer|summary|translation|(?:figure|number|total|date|time|price|link)s?|address)"
_VERDICTS = (
    rf"{_OPENING}(?:that|this|these|those|it) (?:is|are|was|were) {_ADVERBS}(?:all |plain )?(?:wrong|incorrect|false"
    r"|outdated|out of date"
    r"|cheating|a lie|nonsense|bullshit|backwards|the wrong|not (?:quite )?(?:right|correct|true|accurate|it|how"
    r"|the right))\b",
    rf"{_OPENING}(?:that|this|these|those) (?:{_CONTENT} )?(?:does|do) not (?:look|seem|sound) (?:right|correct)\b",
    rf"{_OPENING}(?:that|this|these|those) {_CONTENT} (?:is|are|was|were) {_ADVERBS}"
    r"(?:wrong|incorrect|outdated|out of date|not (?:right|correct))\b",
    rf"{_OPENING}not (?:quite|exactly)\W+i (?:meant|wanted|asked|said)\b",
    rf"{_OPENING}(?:wrong|incorrect|not (?:right|correct|true|like that|that one))(?: \w+)?(?:[,.!:;]|$| -)",
    rf"{_OPENING}(?:that|this) (?:is|was) {_ADVERBS}(?:terrible|horrible|awful|garbage|useless)[.!]*$",
    rf"{_OPENING}that (?:is|was) not (?:the (?!end|worst|only)|what|where|why|my question)",
    rf"{_NO}(?:(?:that|this) (?:is|was) (?:\w+ )?(?:horrible|terrible|awful|stupid|dumb|bad|worse)|why\b|wtf\b"
    r"|(?:do not|never) (?!worry|bother|need|mind|think|know)\w(?!.{0,60}\b(?:yet|for now)\b)|stop \w+ing)",
    rf"{_NO}(?:no\b(?! need| rush| thanks)|not (?:that|this|there|the)\b|that is not\b|i meant?\b"
    r"|you (?:should|need to|must|have to|were|did|are)\b(?! right| fine| good)|\w[^.;?]{0,60}, not (?!yet|now)\w)",
    rf"{_OPENING}(?:please )?(?:stop (?:doing|making|adding|changing|saying|asking|ignoring|guessing|lying|trying)"
    r"|(?:do not|never) (?:ever )?do (?:that|this) again)\b",
)
# The most explicit forms in German, French, Spanish, Portuguese, Italian, Russian, Chinese, Japanese and Korean.
_OTHER_LANGUAGES = (
    r"\bdas (?:ist|war) (?:\w+ )?(?<!nicht )falsch\b|\bdas stimmt nicht\b|\bich habe dir (?:doch )?gesagt\b",
    r"\bdu hast (?:\w+ ){0,5}(?<!nichts )(?:vergessen|falsch|kaputt)\b",
    r"\bc'est faux\b|\btu (?:t'es trompe|te trompes|as oublie|as tort|as casse)|\bpas ce que (?:j'ai|je t'ai) demande",
    r"\b(?:eso|esto) (?:esta mal|es incorrecto|no es lo que)\b",
    r"(?<!no )\bte (?:equivocaste|has equivocado|olvidaste|dije que)\b",
    r"\b(?:isso|isto) (?:esta|ta) errado\b|\bvoce (?:errou|esqueceu|quebrou)\b|\bhai (?:sbagliato|dimenticato)\b",
    r"\bты (?:ошибся|ошиблась|забыл|сломал|не прав)|\bэто (?:неправильно|неверно)\b",
    r"\bя (?:же (?:просил|сказал|говорил)|не просил)",
    r"你(?:又|理解|搞|弄|写|做|说|改){0,3}错了|你又?忘了|^不对[,。! ]|不是我要的|我不是说|谁让你",
    r"間違っています|^違います|そうじゃなくて|틀렸(?:어|잖)",
)
_COMPLAINT = compile_lazily("|".join((*_FAULTS, *_ACCUSATIONS, *_REMINDERS, *_VERDICTS, *_OTHER_LANGUAGES)))

# Text after one of these is hypothetical, a question, or reported speech.
_NOT_ASSERTED = compile_lazily(
    r"\b(?:if|unless|whether|in case|when|whenever|suppose|imagine|sure|ensure|check|verify|confirm|so that|anything"
    r"|everything|hope|glad|good thing|not think|saying|(?:he|she|they|someone) (?:said|says?|thinks?)"
    r"|tell (?:him|her|them)|wenn|falls|si|se|если)\b[^,;]*$|(?:如果|要是)[^,]*$"
    r"|\b(?:have|had|did|do|would|could|can|will) $|\b(?:i am|i feel like|me|he is|she is"
    r"|what)(?: such)? an? (?:\w+ )?$"
)
_RETRACTION = compile_lazily(r"\b(?:my (?:bad|mistake|fault)|just kidding|jk|never ?mind|i was wrong|you were right)\b")
_HARMLESS = compile_lazily(r" ?nothing\b|[^.]{0,60}\b(?:that is|which is|it is) (?:fine|good|great|ok)")


def is_correction(text: str) -> bool:
    """Return whether the unquoted sentences of `text` state that the agent made a mistake."""
    sentences = list_normalized_sentences(text)
    has_complaint = any(_is_asserted(match) for sentence in sentences for match in _COMPLAINT().finditer(sentence))
    return has_complaint and not any(map(_RETRACTION().search, sentences))


def _is_asserted(match: re.Match[str]) -> bool:
    prefix = match.string[max(0, match.start() - 80) : match.start()]
    return not _NOT_ASSERTED().search(prefix) and not _HARMLESS().match(match.string, match.end())
