"""Find private values in imported text, which ACE or a user had already written to a published file.

All other text is private unless it was constructed to be general, so it is never searched.
"""

import posixpath
import re
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path

from clawback.text.strings import build_word_set, compile_lazily

# Start, end and is_private. A public span suppresses the matches inside it, such as a dotted file name in a path.
_Spans = Iterator[tuple[int, int, bool]]

_URL = compile_lazily(r"""(?<![\w+.-])[a-zA-Z][\w+.-]{0,20}+://[^\s<>"'`]++""")
_AT_HOST = compile_lazily(
    r"(?<![\w.%+/-])[\w.%+-]++@(?!(?:latest|next|beta|main|master|types|v?\d[\dx.]{0,5}+)(?![\w.-]*\w))\w[\w.-]*+"
)
_HANDLE = compile_lazily(r"(?<![\w@./-])@[^\W\d]\w++(?![/(]|\.\w|-[\w-]{1,40}/)")
_PATH = compile_lazily(r"""(?<![\w.~/:<*)}\]\\-])(?:~[\w-]*+|\$HOME|\$\{HOME\}|\.\.)?/[\w.~$@%+-][^\s<>"'`,;:|()]*+""")
_WINDOWS_PATH = compile_lazily(r"""(?<![\w\\])(?:[A-Za-z]:[\\/]|\\\\(?=\w{2}))[^\s<>"'`,;|]++""")
_IP = compile_lazily(
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)|(?<![\w:])[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7}(?![\w:])"
)
_MAC = compile_lazily(r"(?<![\w:])[0-9a-fA-F]{2}(?::[0-9a-fA-F]{2}){5}(?![\w:])")
_DOTTED_NAME = compile_lazily(r"(?<![\w./\\-])[^\W_][\w-]*+(?:\.[\w-]++)++(?!\()(?::\d{2,5}\b)?")
_HOST_AND_PORT = compile_lazily(r"(?<![\w./:-])[a-z][a-z0-9-]++:\d{4,5}(?![\w:-]|\.\d)")
_REMOTE_HOST = compile_lazily(
    r"\b(?:ssh|mosh|sftp|ping)(?: -[ipFlJoc] \S{1,99}+| -\w{1,9}+){0,6}+ ([a-zA-Z][\w-]*+)(?![@.]\w)"
    r"|(?<![\w@./-])([a-zA-Z][\w-]++):(?=~|/\w)"
    r"|\b(?:connect to(?: host)?|resolve(?: host(?:name)?:?)?) ([a-zA-Z][\w-]*+)(?= port |: |\")"
    r"|(?:--host(?:name)?[ =]|(?i:host(?:name)?)=|\b(?:psql|mysql|redis-cli) -h )([a-zA-Z][\w-]*+)(?!\.\w)"
    r"|\b(?:[Hh]ost|[Ss]erver|[Mm]achine) (?:is |named |called )?`?([a-zA-Z]++-?\d[\w-]*+|[a-z]++-[a-z]++-?\d++)"
)
# The argument of such a flag identifies a person or a resource of the owner, whatever its format.
_NAMING_FLAG = compile_lazily(
    r"--(?:username|account|owner|author|to|cc|from|recipient|contact|attendee|calendar|chat|mailbox|vault"
    r"|device|city|location)[ =][\"']?([^\W\d][\w.-]*+)(?=[\"'`]| -)"
)
_PHONE = compile_lazily(r"(?<![\w.:/+-])(?:\+\d|\(\d|-?\d)[\d ().-]{5,22}\d(?![\w:/-]|\.\d)")
_NOT_A_PHONE = compile_lazily(
    r"\d{4}[.-]\d\d?[.-]\d\d?\b.*|\d\d?[.-]\d\d?[.-]\d{4}|-?\d+\.\d+|\d+(?:\.\d\d?\b)+.*|\d+000|\d{4}-\d{4}"
)
_STREET = compile_lazily(
    r"\b\d{1,5}[A-Za-z]?,? (?:(?:[A-Z][\w'.-]{0,30}|\d{1,3}(?:st|nd|rd|th)) ){1,4}"
    r"(?i:st|street|ave|avenue|rd|road|blvd|boulevard|lane|ln|drive|dr|court|ct|way|place|pl|square"
    r"|terrace|parkway|close|crescent|highway|circle|loop)\b"
    r"|\b\d{1,5}[a-z]? (?:[a-z]{2,30} ){1,2}(?:street|avenue|road|boulevard)\b"
    r"|\b\d{1,5},? (?i:rue|avenue|boulevard|chemin|allée) [\w' -]{3,40}"
    r"|\b(?:Calle|Avenida|Rua|Via|Piazza|Plaza|ул\.|улица) [^\W\d][\w' ]{2,40}?,? \d{1,5}\b"
    r"|\b(?:[A-Z]\w{1,30} ?)(?i:straße|strasse|str\.|weg|platz|gasse|allee|straat|gatan) \d{1,4}[a-z]?\b"
    r"|\bP\.? ?O\.? Box \d+|\b[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}\b"
)

# Domains that are also file extensions or common attribute names (py, sh, md, rs, id, name) are excluded.
_TOP_LEVEL_DOMAINS = build_word_set(
    """com org net edu gov mil int io ai co dev app me biz xyz cloud tech site online shop blog tv fm gg ly eu us uk
    de fr es it nl be ch at se no dk fi ie pt cz ru ua tr gr ro hu il cn jp kr tw hk sg vn au nz ca mx br ar cl za ng
    local localdomain lan internal intranet corp home private example test invalid onion arpa рф"""
)
_AMBIGUOUS_DOMAINS = build_word_set("sh pl in rs to so cc is id info")
_NOT_HOSTS = build_word_set("localhost example.com example.org example.net asp.net socket.io host.docker.internal")
_CODE_OBJECTS = build_word_set("self this os sys path process console window document logger log config env settings")
_NOT_REMOTE_HOSTS = build_word_set(
    """localhost host hostname server user port into to the a an and or with is in on as for from key keys agent config
    session sessions connection connections command commands access tunnel login it fails failed when will can may
    before after instead without that then does times me you them first only error path file line"""
)
_DECORATORS = build_word_set(
    """property staticmethod classmethod dataclass override param returns return throws deprecated import media ts
    cache fixture mention mentions here everyone channel daily hourly weekly monthly reboot latest types"""
)
_COMMON_PATH = compile_lazily(
    r"""/(?:tmp|var|var/(?:tmp|log|run|lib)|etc|usr|usr/local|opt|opt/homebrew|home|Users|root|mnt|srv|proc|sys|run|dev)
      | /dev/(?:null|zero|u?random|std(?:in|out|err)|tty|shm|fd/\d+)
      | (?:/usr|/usr/local|/opt/homebrew)?/(?:s?bin|lib|lib64|include|share)
        (?:/(?:env|(?:ba|z|da)?sh|python[\d.]*|node))?
      | (?:/usr)?/s?bin/[\w.+-]+ | /proc/(?:self(?:/\w+)?|cpuinfo|meminfo)
      | /etc/(?:hosts|passwd|group|os-release|resolv\.conf|fstab|crontab|profile|localtime|sudoers)
      | ~/\.(?:bashrc|zshrc|profile|bash_profile|gitconfig|npmrc|config|cache|local/bin|openclaw)
      | /(?:new|reset|stop|help|status|compact|model)""",
    re.VERBOSE,
)


def find_private_values(text: str, workspace: Path) -> list[str]:
    """Return the distinct addresses, phone numbers, handles, hosts, URLs and paths outside `workspace` in `text`.

    An ambiguous value counts as private, since a false positive only hides a lesson from groups.
    """
    spans = [
        *_find_urls_and_paths(text, posixpath.normpath(workspace.as_posix())),
        *_find_hosts(text),
        *_find_personal_data(text),
    ]
    private_values, covered_offset = [], 0
    for start, end, is_private in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > covered_offset and is_private:
            private_values.append(text[start:end].rstrip(".,;:!?)]"))
        covered_offset = max(covered_offset, end)
    return list(dict.fromkeys(private_values))


def _find_urls_and_paths(text: str, workspace: str) -> _Spans:
    yield from ((*match.span(), True) for pattern in (_URL, _WINDOWS_PATH) for match in pattern().finditer(text))
    for match in _PATH().finditer(text):
        # `workspace` may contain a space, at which `_PATH` stops matching.
        full_match = _PATH().match("/x" + text[match.start() + len(workspace) :][:1024])
        if " " in workspace and text.startswith(workspace, match.start()) and full_match:
            path_literal = workspace + full_match[0][2:]
        else:
            path_literal = match[0]
        path = posixpath.normpath(re.sub(r"^\$\{?HOME\}?", "~", path_literal.rstrip(".!?]")))
        is_in_workspace = f"{posixpath.expanduser(path) if path[:2] == '~/' else path}/".startswith(f"{workspace}/")
        yield match.start(), match.start() + len(path_literal), not (is_in_workspace or _COMMON_PATH().fullmatch(path))


def _find_hosts(text: str) -> _Spans:
    yield from ((*match.span(), True) for pattern in (_AT_HOST, _MAC) for match in pattern().finditer(text))
    for match in _IP().finditer(text):
        if _is_private_ip(match[0]) and not text[max(0, match.start() - 8) : match.start()].lower().endswith(
            "version "
        ):
            yield *match.span(), True
    yield from ((*match.span(), True) for match in _DOTTED_NAME().finditer(text) if _is_host(match[0].lower()))
    for match in _HOST_AND_PORT().finditer(text):
        yield *match.span(), match[0].partition(":")[0] not in _NOT_REMOTE_HOSTS
    for match in _REMOTE_HOST().finditer(text):
        group_index = match.lastindex or 0
        if match[group_index].lower() not in _NOT_REMOTE_HOSTS:
            yield *match.span(group_index), True


def _is_private_ip(ip_literal: str) -> bool:
    try:
        address = ip_address(ip_literal)
    except ValueError:
        return False
    return (
        not (address.is_loopback or address.is_unspecified)
        and any(map(str.isdigit, ip_literal))
        and len(ip_literal) > 5
    )


def _is_host(dotted_name: str) -> bool:
    name = dotted_name.partition(":")[0]
    labels = name.split(".")
    if name in _NOT_HOSTS or (labels[0] in _CODE_OBJECTS and len(labels) == 2):
        return False
    return labels[-1] in _TOP_LEVEL_DOMAINS or (
        labels[-1] in _AMBIGUOUS_DOMAINS and labels[0] in ("www", "api", "mail", "app")
    )


def _find_personal_data(text: str) -> _Spans:
    yield from ((*match.span(), True) for match in _STREET().finditer(text))
    yield from ((*match.span(), True) for match in _HANDLE().finditer(text) if match[0][1:] not in _DECORATORS)
    yield from ((*match.span(1), True) for match in _NAMING_FLAG().finditer(text))
    for match in _PHONE().finditer(text):
        digit_count = sum(map(str.isdigit, match[0]))
        is_grouped = match[0][0] in "+(" or re.fullmatch(r"\d{3}-\d{4}", match[0])
        if (7 if is_grouped else 9) <= digit_count <= 16 and (is_grouped or not _NOT_A_PHONE().fullmatch(match[0])):
            yield *match.span(), True
