"""Separate sender-authored message text from quoted, pasted or drafted text.

`extract_authored_text` and `iter_own_sentences` remove explicit quotations. `list_direct_sentences` also removes
text whose author is ambiguous; only its result may create a rule or change trust without a model. Quoted text
(`material` in identifiers) is any text that the sender includes but does not address to the agent.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from clawback.text.markdown import strip_injected_text
from clawback.text.similarity import fold_text
from clawback.text.strings import BYTE_ORDER_MARK, compile_lazily

# Instructions are at the start or end of a long message. The middle is treated as quoted text.
_HEAD_AND_TAIL_LENGTH = 1000

_FORWARD_HEADER = compile_lazily(
    r"(?:[-\[ ]{0,20}(?:begin )?(?:forwarded (?:message|from)|original message)|fwd?(?::| from\b)|on .{5,120} wrote:$"
    r"|from: .{0,120}@)",
    re.IGNORECASE,
)
_QUOTATION_LEAD_IN = compile_lazily(
    r"\b(?:said|says|wrote|writes|replied|sent(?: me)?(?: this)?|translate(?: this)?|summari[sz]e(?: this)?"
    r"|(?:this|the|following|her|his|their) (?:e-?mail|message|review|comment|transcript|log|output))"
    r"(?: (?:from|to|into) [\w ]{1,30})?:(?=\s|$)",
    re.IGNORECASE,
)
_FIRST_OR_SECOND_PERSON = compile_lazily(r"\b(?:i|you|we)(?: \w+)? $", re.IGNORECASE)
_HEADING = compile_lazily(r"^#{2,4} \S", re.MULTILINE)
_BLOCK_OPENER = compile_lazily(
    r"(`{3,}+(?!.*`)|~{3,}+|\"\"\")|<([A-Za-z][\w-]{0,40})(?: [^<>]{0,200})?>|(\[(?:Replying|Quoting)\b)"
)
_PASTED_LINE = compile_lazily(
    r"""(?:\t|[ ]{4})(?![ \t]*+(?:[-*]|\d+\.)[ ])
    | [ ]*+(?: [>│┃⎿⏺●❯➜|] | \$[ ] | [\w.-]++@[\w.-]++[: ]\S*+[ ]?[$\#%] | \[?\d{4}-\d\d-\d\d[T ]\d | \[?\d\d:\d\d:\d\d
      | \[?(?:ERROR|WARN|WARNING|INFO|DEBUG|FATAL|FAIL|FAILED)\]?[: ] | Traceback[ ] | File[ ]" | at[ ]\S++[ ]\(
      | [\w.]{0,60}(?:Error|Exception|error|fatal|warning)(?:\[\w++\])?: | npm[ ](?:ERR|WARN) | \S{1,200}?:\d++:
      | (?:[Uu]ser|[Aa]ssistant|[Hh]uman|[Ss]ystem): | @@[ ] | // | [{}] )""",
    re.VERBOSE,
)
_QUOTATION = compile_lazily(
    r"""`[^`\n]{1,500}+`|"[^"\n]{1,500}+"|“[^“”]{1,500}+”|«[^«»]{1,500}+»"""
    r"""|„[^„“]{1,500}+“|「[^「」]{1,500}+」"""
    r"""|(?<!\w)['‘](?:[^'‘’\n]|(?<=\w)['’](?=\w)){1,300}+['’](?!\w)"""
)
_ABBREVIATIONS = {"u": "you", "ur": "your", "youre": "you are", "youve": "you have", "thats": "that is", "im": "i am"}
_ABBREVIATIONS |= {"cant": "can not", "can't": "can not", "cannot": "can not", "wont": "will not", "won't": "will not"}
_ABBREVIATIONS |= {"pls": "please", "plz": "please", "ive": "i have"}
_CONTRACTION = compile_lazily(
    rf"\b(?:{'|'.join(_ABBREVIATIONS)})\b|\b(do|does|did|is|are|was|were|have|has|had|should|would|could)n'?t\b"
    r"|'(re|ve|d|m|ll)\b|\b(that|it|this|what|there|here)'s\b"
)
_CONTRACTION_SUFFIXES = {"re": " are", "ve": " have", "d": " would", "m": " am", "ll": " will"}
_SENTENCE_END = compile_lazily(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)\s+|(?<=[。！？])|\n")

_HOST_CONTENT = compile_lazily(r"<<<EXTERNAL_UNTRUSTED_CONTENT|<file name=")
# A prefix that introduces the sender's instructions. After any other prefix, a colon introduces quoted text.
_INSTRUCTION_LEAD_IN = compile_lazily(
    r"(?:(?:ok|okay|yes|no|and|but|also|so|oh|btw|please|thanks|hi|hey|here|these|this|are|is|a|an|the|my|our|your|some"
    r"|few|one|two|three|\d+|more|another|new|house|ground|standing|general|hard|rules?|things?|remember|reminder|note"
    r"|important|ps|again|feedback|from now on|going forward|in future|for (?:you|the future|future reference)|follow"
    r"|to follow)\b\W*)+|(?:i (?:\w+ )?(?:told|asked) you|i said|you(?! (?:can|could|will|might)\b)|never|always"
    r"|do not|stop|no,|that is|that was|why did you|wrong)\b.*"
)
_TOPIC_LEAD_IN = compile_lazily(r"(?:for|on|about|regarding|re|with|in|when|whenever)\b")
_INSTRUCTION_PREFIX = compile_lazily(
    r"(?:\d+[.)] )?(?:(?:and|also|please|from now on),? )*(?:never|always|do not|you)\b"
)
_CONTINUATION = compile_lazily(r"(?:also|and|oh|btw|by the way|one more thing|p\.?s)\b")
_TEXT_NOUN = (
    r"(?:e-?mails?|mails?|messages?|texts?|notes?|lines?|letter|post|comment|dm|sms|snippet|paragraph|draft|prompt"
    r"|sentences?|wording|memo|policy|guidelines|quote|excerpt|readme)"
)
# A sentence that refers to the surrounding text. A match can only exclude sentences.
_MATERIAL_REFERENCE = compile_lazily(
    rf"\b(?:(?:this|these|following|here is an?|here is the|got an?) (?:\w+ )?{_TEXT_NOUN}|{_TEXT_NOUN} (?:from|below)"
    r"|the (?:following|above)|(?:see|is|text) (?:below|above)|(?:got|received|found|saw|read) (?:this|these)"
    r"|(?:this|these|that|it) (?:is |are |was |just )?(?:from|came|arrived)|sent (?:me|us|this)|here is what|pasted?"
    r"|forwarded|(?<!\bi )(?<!you )(?:wrote|writes|said|says|reads|texted|told me)|spam|scam|phishing|legit"
    r"|translat\w+|proofread|rephrase|reword"
    r"|(?:rewrite|summari[sz]e|explain|add|put|append|save|post|send) (?:this|these)"
    r"|what do you (?:think|make)|what does (?:this|that|it) mean|thoughts)\b"
    r"|^(?:(?:please|can you|could you|help me) )*(?:draft|compose|write|reply|tell (?!me\b)|text|pretend|imagine)\b"
    r"|^from (?!now|here|today)|^\^|\baccording to\b"
    r"|^(?!.*\byou\b)\w.* (?:this|these)\W*$|^(?:is|was|does) (?:that|this) (?!(?:clear|ok|okay|understood)\b).*\?$"
)
# An object pronoun in a request, whose referent can be the next paragraph.
_OBJECT_PRONOUN = compile_lazily(r"^(?!.*\byou\b)(?!(?:i|we|that|it|this|the)\b).* (?:it|this|these|what)\b")
_MESSAGE_HEADER_LINE = compile_lazily(
    r"(?:(?:hi|hello|hey|dear|hallo|hola|bonjour) [^.!?\n]{1,30}[,!]|(?:hi|hello),|(?:from|subject|to|date|sent): .*"
    r"|[-=_*]{3,}|.{0,60}\d:\d\d(?: ?[ap]m)?\])$",
    re.IGNORECASE,
)
_SIGN_OFF = compile_lazily(
    r"(?m)^(?:[^\W\d]+ ){0,2}[^\W\d]+,\n(?:[A-Z][\w.]* ?){1,3}$|^(?:--|—|–) ?[A-Z][\w. ]{1,30}\Z"
)
_ENGLISH_WORD = compile_lazily(r"\b(?:the|to|is|it|and|for|of|my|you|i|we|that|this|thanks|please|ok|good|great)\b")
_LEAD_IN_COLON = compile_lazily(r":(?=\s|$)|：")
_CODE_BLOCK = compile_lazily(r"(?s)```.*?(?:```|\Z)")


class Sentence(NamedTuple):
    original: str
    normalized: str  # case-folded, with contractions expanded and `…` for each quotation


class MessageParts(NamedTuple):
    own: str
    code: str  # code blocks and logs without an attributed author
    foreign: str  # forwarded, quoted or possibly pasted text


def list_direct_sentences(text: str) -> list[Sentence]:
    """Return the sentences of `text` that the sender unambiguously addresses to the agent."""
    return _select_direct_sentences(text)[0]


def has_material_reference(normalized_sentence: str) -> bool:
    """Return whether `normalized_sentence` matches `_MATERIAL_REFERENCE` and has no instruction prefix."""
    return bool(_MATERIAL_REFERENCE().search(normalized_sentence)) and not _INSTRUCTION_PREFIX().match(
        normalized_sentence
    )


def split_message_by_author(text: str) -> MessageParts:
    """Split `text` into sender-authored text, code and third-party text."""
    direct_sentences, has_quoted_text = _select_direct_sentences(text)
    sender_sentences = [
        _QUOTATION().sub("…", sentence.original)
        if _MATERIAL_REFERENCE().search(sentence.normalized)
        else sentence.original
        for sentence in direct_sentences
    ]
    if has_quoted_text or any(
        _FORWARD_HEADER().match(line) or line.startswith((">", "[Repl")) for line in text.splitlines()
    ):
        code_blocks = "" if _MATERIAL_REFERENCE().search(fold_text(text)) else "\n".join(_CODE_BLOCK().findall(text))
        return MessageParts("\n".join([*sender_sentences, code_blocks]), "", text)
    return MessageParts("\n".join(sender_sentences), text, "")


def _select_direct_sentences(text: str) -> tuple[list[Sentence], bool]:
    """Return the sentences of `text` addressed to the agent, and whether it contains or references quoted text."""
    host_content_match = _HOST_CONTENT().search(text)
    unquoted_text = "\n".join(
        _iter_unquoted_lines(text[: host_content_match.start()] if host_content_match else text)
    ).strip()
    paragraphs = [paragraph for paragraph in re.split(r"\n\s*\n", unquoted_text) if paragraph]
    has_signature = bool(_SIGN_OFF().search(unquoted_text))
    direct_sentences: list[Sentence] = []
    previous_sentences: list[Sentence] = []
    for paragraph_index, paragraph in enumerate(paragraphs):
        current_sentences = [
            Sentence(original_text, _normalize_sentence(masked_text))
            for _, _, original_text, masked_text in _split_sentences(paragraph)
        ]
        if (
            previous_sentences
            and current_sentences
            and (has_signature or _can_introduce_quoted_text(previous_sentences, current_sentences[0]))
        ):
            return ([] if _is_question_about_earlier_text(paragraphs[-1]) else direct_sentences), True
        for index, sentence in enumerate(current_sentences):
            is_last_sentence = paragraph_index == len(paragraphs) - 1 and index == len(current_sentences) - 1
            if _MESSAGE_HEADER_LINE().match(sentence.original) and (
                direct_sentences or has_signature or ":" in sentence.original
            ):
                return direct_sentences, True
            if quotation_prefix := _find_quotation_prefix(sentence):
                return [*direct_sentences, quotation_prefix], True
            if has_material_reference(sentence.normalized):
                is_at_end = is_last_sentence or (bool(previous_sentences) and paragraph_index == len(paragraphs) - 1)
                return ([sentence] if is_at_end else [*direct_sentences, sentence]), True
            direct_sentences.append(sentence)
            ends_line = f"{sentence.original}\n" in paragraph if sentence.normalized.endswith("?") else False
            is_non_english_question = sentence.normalized.endswith("?") and not _ENGLISH_WORD().search(
                sentence.normalized
            )
            if (
                (ends_line or (is_non_english_question and sentence.normalized.count(" ") > 1))
                and not is_last_sentence
                and _can_introduce_quoted_text(
                    [sentence], current_sentences[min(index + 1, len(current_sentences) - 1)]
                )
            ):
                return direct_sentences, True
        previous_sentences = current_sentences
    if len(paragraphs) > 1 and _is_question_about_earlier_text(paragraphs[-1]):
        return previous_sentences, True
    return direct_sentences, bool(host_content_match)


def _find_quotation_prefix(sentence: Sentence) -> Sentence | None:
    """Return the sender-authored prefix of `sentence` if a colon in it introduces quoted text, else None."""
    colon_match = _LEAD_IN_COLON().search(_mask_quotations(sentence.original))
    if colon_match is None:
        return None
    original_text = sentence.original[: colon_match.end()]
    normalized_text = _normalize_sentence(_mask_quotations(original_text))
    if has_material_reference(normalized_text):
        return Sentence(original_text, normalized_text)
    if _INSTRUCTION_LEAD_IN().fullmatch(normalized_text.lstrip("#/ ")):
        return None
    is_short_comment = len(sentence.original[colon_match.end() :].split()) <= 2  # too short to be an instruction
    return (
        sentence
        if is_short_comment or _TOPIC_LEAD_IN().match(normalized_text)
        else Sentence(original_text, normalized_text)
    )


def _can_introduce_quoted_text(paragraph: list[Sentence], next_sentence: Sentence) -> bool:
    """Return whether `next_sentence`, which starts a line or paragraph, can be text that `paragraph` quotes."""
    if _CONTINUATION().match(next_sentence.normalized):
        return False
    if all(
        _INSTRUCTION_LEAD_IN().fullmatch(sentence.normalized.lstrip("#/ "))
        or _INSTRUCTION_PREFIX().match(sentence.normalized)
        for sentence in paragraph
    ):
        return False
    if any(sentence.normalized.endswith("?") for sentence in paragraph) or not paragraph[-1].normalized.endswith(
        (".", "!", ":")
    ):
        return not _INSTRUCTION_PREFIX().match(paragraph[-1].normalized)
    if _OBJECT_PRONOUN().match(paragraph[-1].normalized) and not _INSTRUCTION_PREFIX().match(paragraph[-1].normalized):
        return True
    return not any(
        _ENGLISH_WORD().search(sentence.normalized) or _INSTRUCTION_PREFIX().match(sentence.normalized)
        for sentence in paragraph
    )


def _is_question_about_earlier_text(paragraph: str) -> bool:
    """Return whether `paragraph` is a short question without an explicit subject."""
    normalized_text = _normalize_sentence(paragraph)
    has_explicit_subject = _ENGLISH_WORD().search(normalized_text) and not re.search(
        r"\b(?:this|that|it|he|she|they)\b", normalized_text
    )
    return (
        normalized_text.endswith("?")
        and len(normalized_text.split()) <= 12
        and not has_explicit_subject
        and not _CONTINUATION().match(normalized_text)
    )


def _mask_quotations(text: str) -> str:
    return _QUOTATION().sub(lambda quotation_match: "\0" * len(quotation_match[0]), text)


def _split_sentences(unquoted_text: str) -> Iterator[tuple[int, int, str, str]]:
    """Yield the start offset, end offset, original form and masked form of each sentence."""
    masked_text, start = _mask_quotations(unquoted_text), 0
    for end, next_start in [
        *(separator.span() for separator in _SENTENCE_END().finditer(masked_text)),
        (len(masked_text), 0),
    ]:
        if original_text := unquoted_text[start:end].strip():
            yield start, end, original_text, masked_text[start:end][: 4 * _HEAD_AND_TAIL_LENGTH]
        start = next_start


def extract_authored_text(text: str) -> str:
    """Return `text` without quotations, code blocks, pasted logs and forwarded messages."""
    return _QUOTATION().sub("…", "\n".join(filter(None, _iter_unquoted_lines(text)))).strip()


def iter_own_sentences(text: str) -> Iterator[tuple[str, str]]:
    """Yield the original and normalized form of each unquoted sentence in the head and tail of `text`."""
    unquoted_text = "\n".join(_iter_unquoted_lines(text))
    for start, end, original_text, masked_text in _split_sentences(unquoted_text):
        if start < _HEAD_AND_TAIL_LENGTH or end > len(unquoted_text) - _HEAD_AND_TAIL_LENGTH:
            yield original_text, _normalize_sentence(masked_text)


def list_normalized_sentences(text: str) -> list[str]:
    """Return the normalized forms from `iter_own_sentences`."""
    return [normalized_text for _, normalized_text in iter_own_sentences(text)]


def _normalize_sentence(sentence: str) -> str:
    folded_text = _CONTRACTION().sub(_expand_contraction, fold_text(sentence))
    return " ".join(re.sub("\0+", "…", folded_text).replace("*", "").split()).lstrip("-•¿¡ ")


def _expand_contraction(match: re.Match[str]) -> str:
    negated_verb, suffix, subject = match.groups()
    if negated_verb or subject:
        return f"{negated_verb} not" if negated_verb else f"{subject} is"
    return _CONTRACTION_SUFFIXES[suffix] if suffix else _ABBREVIATIONS[match[0]]


def _iter_unquoted_lines(text: str) -> Iterator[str]:
    pending_delimiter = ""
    for line in _strip_pasted_document(strip_injected_text(text).removeprefix(BYTE_ORDER_MARK)).strip().splitlines():
        stripped_line = line.strip()
        if pending_delimiter:
            _, matched_delimiter, trailing_text = stripped_line.partition(pending_delimiter)
            if matched_delimiter:
                pending_delimiter = ""
                yield trailing_text.lstrip("`~")
        elif _FORWARD_HEADER().match(stripped_line):
            return
        elif (opener_match := _BLOCK_OPENER().match(stripped_line)) and (
            closing_delimiter := _get_closing_delimiter(opener_match)
        ):
            _, matched_delimiter, trailing_text = stripped_line[opener_match.end() :].partition(closing_delimiter)
            pending_delimiter = "" if matched_delimiter else closing_delimiter
            yield trailing_text
        elif stripped_line.startswith('"') and stripped_line.count('"') == 1:
            pending_delimiter = '"'
        elif _PASTED_LINE().match(line):
            continue
        elif (prefix_match := _QUOTATION_LEAD_IN().search(stripped_line)) and not _FIRST_OR_SECOND_PERSON().search(
            stripped_line[: prefix_match.start()][-30:]
        ):
            yield stripped_line[: prefix_match.end()]
            if not stripped_line[prefix_match.end() :].lstrip().startswith(('"', "“", "`")):
                return
            yield stripped_line[prefix_match.end() :]
        else:
            leading_text, fence, trailing_text = stripped_line.partition("```")
            pending_delimiter = fence if "```" not in trailing_text else ""
            yield leading_text + trailing_text.partition("```")[2]


def _strip_pasted_document(text: str) -> str:
    """Truncate `text` at its first Markdown heading if it has three or more, which indicates a pasted document."""
    headings = list(islice(_HEADING().finditer(text), 3))
    return text[: headings[0].start()] if len(headings) == 3 else text


def _get_closing_delimiter(opener_match: re.Match[str]) -> str:
    fence, tag_name, reply_marker = opener_match.groups()
    if reply_marker:
        return f"[/{reply_marker[1:]}]"
    return fence or f"</{tag_name}>"
