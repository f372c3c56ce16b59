from clawback.autonomy.guidance import add_playbook, list_playbooks


def test_rejects_duplicate_empty_and_long_playbooks(ctx):
    results = [add_playbook(ctx, text) for text in ("Split by plan.", " split  BY plan. ", "Look. " * 70, " ")]
    assert results == ["added", "duplicate", "rejected", "rejected"]
    assert [playbook.instruction for playbook in list_playbooks(ctx)[5:]] == ["Split by plan."]
