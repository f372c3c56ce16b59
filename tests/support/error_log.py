"""Transcripts with failures, and sample entries of `.learnings/`."""

from datetime import timedelta

from tests.support.transcripts import START, Transcript


def build_failing_transcript(session="s1", day=0, program="python", fixed=False, **request_options):
    """Return a session on day index `day` in which `program` is not found. `fixed` adds a successful retry."""
    transcript = Transcript(session, start=START + timedelta(days=day - 20)).add_request(
        "Make the report.", **request_options
    )
    transcript.add_exec(f"{program} report.py", f"/bin/sh: 1: {program}: command not found", exit=127)
    if fixed:
        transcript.add_exec(f"{program}3 report.py", "Wrote report.html")
    return transcript.add_reply()


def build_multi_failure_transcript(session, programs, day=0):
    transcript = Transcript(session, start=START + timedelta(days=day - 20))
    for program in programs:
        transcript.add_request("Run it.").add_exec(
            program, f"/bin/sh: 1: {program}: command not found", exit=127
        ).add_reply()
    return transcript


FIRST_ENTRY = """\
## [ERR-20260301-001] deploy

**Logged**: 2026-03-01T10:00:00+02:00
**Priority**: medium
**Status**: pending
**Area**: infra

### Summary
The upload stops half-way.

### Error
```
## [ERR-20260301-999] only quoted
**Status**: resolved
---
```

### Metadata
- Pattern-Key: net.upload_stalls
- Recurrence-Count: 2
- First-Seen: 2026-03-01
- Last-Seen: 2026-03-25

---
"""
SECOND_ENTRY = "## [ERR-20260302-002] backup\n\n**Status**: resolved\n\n### Error\n```\ndisk full\n```\n\n---\n"
ERRORS_PAGE = f"# Errors\n\nOur notes.\n\n---\n\n{FIRST_ENTRY}\nA remark between entries.\n\n{SECOND_ENTRY}"
