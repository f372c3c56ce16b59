import pytest

from clawback.admin.host_setup import build_disable_patch, build_enable_patch, explain_disabled_hook

ON, OFF = {"enabled": True}, {"enabled": False}
CLAWBACK_ENTRIES = {"clawback-sweep": ON, "clawback-context": ON}


def build_hook_settings(**internal_settings):
    return {"hooks": {"internal": internal_settings}}


@pytest.mark.parametrize(
    ("settings", "is_reinstall", "expected_patch"),
    [
        ({}, False, build_hook_settings(entries=CLAWBACK_ENTRIES)),
        (build_hook_settings(enabled=True), False, {}),  # an entry would create an allowlist
        (
            build_hook_settings(enabled=True, entries={"mine": OFF}),
            False,
            build_hook_settings(entries=CLAWBACK_ENTRIES),
        ),
        (
            build_hook_settings(enabled=False, entries={"mine": ON}),
            False,
            build_hook_settings(entries=CLAWBACK_ENTRIES),
        ),
        (build_hook_settings(entries=CLAWBACK_ENTRIES | {"clawback-sweep": OFF}), True, {}),
        (
            build_hook_settings(entries=CLAWBACK_ENTRIES | {"clawback-sweep": OFF}),
            False,
            build_hook_settings(entries={"clawback-sweep": ON}),
        ),
    ],
)
def test_enable_patch_affects_no_other_hook(settings, is_reinstall, expected_patch):
    assert build_enable_patch(settings, with_plugin=False, is_reinstall=is_reinstall) == expected_patch


@pytest.mark.parametrize(
    ("settings", "expected_patch"),
    [
        ({}, {}),
        (build_hook_settings(enabled=True), {}),
        (build_hook_settings(entries=CLAWBACK_ENTRIES), {"hooks": None}),
        (
            build_hook_settings(enabled=True, entries=CLAWBACK_ENTRIES),
            {"hooks": None},
        ),  # the flag alone would load every hook
        (build_hook_settings(enabled=False, entries=CLAWBACK_ENTRIES), build_hook_settings(entries=None)),
        (
            build_hook_settings(enabled=True, entries=CLAWBACK_ENTRIES | {"mine": ON}),
            build_hook_settings(entries=dict.fromkeys(CLAWBACK_ENTRIES)),
        ),
        ({"plugins": {"allow": [], "entries": {"clawback": OFF}}}, {"plugins": {"entries": None}}),
    ],
)
def test_disable_patch_affects_no_other_hook(settings, expected_patch):
    assert build_disable_patch(settings) == expected_patch


def test_explains_disabled_hook():
    assert "All hooks are off" in explain_disabled_hook(build_hook_settings(enabled=False), "clawback-context")[0]
    assert (
        "hooks enable"
        in explain_disabled_hook(build_hook_settings(entries={"clawback-context": OFF}), "clawback-context")[1]
    )
    assert explain_disabled_hook(build_hook_settings(entries=CLAWBACK_ENTRIES), "clawback-context") is None


def test_disable_patch_keeps_included_section():
    settings = {"plugins": {"entries": {"clawback": {"enabled": False}}}}
    assert build_disable_patch(settings) == {"plugins": None}
    assert build_disable_patch(settings, includes=[("plugins",)]) == {"plugins": {"entries": None}}
