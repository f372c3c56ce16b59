import random

import pytest

from clawback.text.similarity import (
    SimilarityIndex,
    compute_similarity,
    extract_terms,
    find_conflicts,
    is_near_duplicate,
)


@pytest.mark.parametrize(
    ("text", "other_text"),
    [
        ("The backups FAILED", "backup failure"),
        ("caching, running, retries, quoted, added", "cache run retry quote add"),
        ("installation, configured, APIs", "install configuration API"),
        ("Café STRASSE", "cafe\u0301 straße"),
        ("ｆｕｌｌ width", "full width"),
        ("the user’s file_name", "user file name"),
        ("1,000 rows of 80GB, three times", "1000 rows 80 gb 3 times"),
        ("РЕЗЕРВНАЯ копия", "резервная Копия"),
    ],
)
def test_variants_have_equal_terms(text, other_text):
    assert extract_terms(text) == extract_terms(other_text) != []


def test_extracts_terms_from_other_scripts():
    assert extract_terms("备份失败 npm安装") == ["备份", "份失", "失败", "npm", "安装"]
    assert extract_terms("बैकअप विफल") == ["बैकअप", "विफल"]


def test_computes_jaccard_similarity():
    assert compute_similarity("red green blue", "Blue green pink") == 0.5
    assert compute_similarity("👍", "👍") == 1
    assert compute_similarity("", "") == compute_similarity("cat", "dog") == 0


@pytest.mark.parametrize(
    ("text", "other_text"),
    [
        ("The nightly backup failed", "Nightly backups are failing again"),
        ("Quote globs in zsh commands", "In zsh commands, always quote the globs"),
        ("Never push to main", "Don't push to main."),
        ("Never push to main", "On main, do not push"),
        ("Use pnpm instead of npm", "Use pnpm, not npm"),
        ("Use pnpm instead of npm", "Don't use npm; use pnpm"),
        ("Run tests before pushing", "Before pushing, run the tests"),
        ("Run tests before pushing", "Push after running tests"),
        ("Check disk and memory", "Check memory and disk"),
        ("Disk at 80% on the server", "The server disk is at 80%"),
        ("每晚的数据库备份失败了", "每晚数据库备份失败了"),
        (
            "Review stale billing alerts covering invoices, refunds, payouts",
            "Review stale billing alerts covering invoices, refunds, payouts with finance during next week's planning"
            " meeting downtown",
        ),
    ],
)
def test_detects_near_duplicate(text, other_text):
    assert is_near_duplicate(text, other_text)
    assert is_near_duplicate(other_text, text)


@pytest.mark.parametrize(
    ("text", "other_text", "expected"),
    [
        ("nightly database backup failed", "nightly database backup succeeded", {"outcome"}),
        ("the staging API is up", "the staging API is down", {"outcome"}),
        ("this migration script is safe", "this migration script is unsafe", {"outcome"}),
        ("the report is readable", "the report is unreadable", {"outcome"}),
        ("main disk at 80% today", "main disk at 95% today", {"numbers"}),
        ("disk 1 at 80%", "disk 1 at 95%", {"numbers"}),
        ("restart worker web1 tonight", "restart worker web2 tonight", {"numbers"}),
        ("set strict mode to true", "set strict mode to false", {"booleans"}),
        ("dark mode is on", "dark mode is off", {"booleans"}),
        ("always push to main", "never push to main", {"negation"}),
        ("deploy with tests", "deploy without tests", {"negation"}),
        ("don't push, don't merge", "don't push, merge", {"negation"}),
        ("the backup ran", "the backup did not", {"negation"}),
        ("Das Backup läuft heute", "Das Backup läuft heute nicht", {"negation"}),
        ("la copia funciona", "la copia no funciona", {"negation"}),
        ("сервер работает", "сервер не работает", {"negation"}),
        ("请在周五部署服务", "请不要在周五部署服务", {"negation"}),
        ("每晚的数据库备份失败", "每晚的数据库备份成功", {"outcome"}),
        ("use pnpm instead of npm", "use npm instead of pnpm", {"negation", "order"}),
        ("prefer tabs over spaces", "I prefer spaces over tabs", {"order"}),
        ("run lint before commit", "run lint after commit", {"order"}),
        ("usage went from 80 to 95", "usage went from 95 to 80", {"order"}),
        ("Alice owes Bob", "Bob owes Alice", {"order"}),
    ],
)
def test_finds_conflict_kinds(text, other_text, expected):
    assert find_conflicts(text, other_text) == find_conflicts(other_text, text) == expected
    assert not is_near_duplicate(text, other_text)


def test_index_matches_pairwise_comparison():
    rng = random.Random(1)
    words = "backup disk mail sync queue log cache host job key port not failed passed 1 2 3 the"
    vocabulary = words.split()
    index, texts = SimilarityIndex(), {}
    match_count = 0
    for iteration in range(400):
        key, text = rng.randrange(80), " ".join(rng.sample(vocabulary, rng.randint(1, 14)))
        text += rng.choice(["", f" rare{chr(97 + key % 26)}"])
        duplicates = {stored_key for stored_key in texts if is_near_duplicate(text, texts[stored_key])}
        scores = {stored_key: compute_similarity(text, texts[stored_key]) for stored_key in texts}
        assert sorted(index.find_matches(text)) == sorted(duplicates)
        assert len(index.find_matches(text, limit=1)) == min(1, len(duplicates))
        assert set(index.find_matches(text, 0.4)) == {stored_key for stored_key in texts if scores[stored_key] >= 0.4}
        nearest_matches = index.find_nearest(text, 3)
        assert [score for _, score in nearest_matches] == sorted(filter(None, scores.values()), reverse=True)[:3]
        assert all(scores[stored_key] == score for stored_key, score in nearest_matches)
        match_count += len(duplicates)
        if iteration % 4:
            index.add_text(key, text)
            texts[key] = text
        else:
            index.remove_text(key)
            texts.pop(key, None)
        assert len(index) == len(texts)
    assert match_count > 100
