"""If a failed call's result cannot be amended, its fix blocks one identical retry or joins the next prompt."""

import pytest

from tests.support.recall import (
    MAIN_SESSION,
    PERMISSION_ERROR,
    build_prompt_request,
    build_result_request,
    learn_deploy_fix,
    list_hinted_ids,
    run_recall,
)

pytestmark = pytest.mark.usefixtures("use_fork_server")

FAILURE = build_result_request("./deploy.sh", PERMISSION_ERROR, 126, can_amend_result=False)
RETRY = {
    "event": "tool_call",
    "session": MAIN_SESSION,
    "owner": True,
    "tool": "exec",
    "args": {"command": "./deploy.sh"},
}


@pytest.mark.parametrize(
    ("requests", "expected_index"),
    [
        pytest.param([RETRY, RETRY, FAILURE, RETRY, build_prompt_request("Next.")], 0, id="one retry is refused"),
        pytest.param(
            [RETRY | {"args": {"command": "ls"}}, build_prompt_request("Next."), build_prompt_request("Last.")],
            1,
            id="next prompt",
        ),
        pytest.param([build_result_request("ls -l"), RETRY], 1, id="retry blocked after read-only call"),
        pytest.param(
            [
                build_result_request("chmod +x deploy.sh"),
                RETRY,
                build_result_request("./deploy.sh"),
                build_prompt_request("Next."),
            ],
            None,
            id="repair",
        ),
        pytest.param(
            [build_result_request("bash deploy.sh"), RETRY, build_prompt_request("Next.")], None, id="already fixed"
        ),
        pytest.param([RETRY | {"run": "other"}], None, id="another run"),
        pytest.param([build_prompt_request("Next.", fresh=True)], None, id="new conversation"),
        pytest.param([build_prompt_request("Next.", owner=False)], None, id="private lesson"),
    ],
)
def test_delivers_deferred_hint_at_most_once(home, requests, expected_index):
    lesson_id = learn_deploy_fix(home)
    failure_answer, *answers = run_recall(home, FAILURE, *requests)
    assert failure_answer == {"lessons": [], "deferred": True}
    assert list_hinted_ids(answers) == [
        [lesson_id] if index == expected_index else [] for index in range(len(requests))
    ]
