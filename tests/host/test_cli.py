import pytest

from clawback.host import cli
from clawback.host.cli import list_host_jobs


@pytest.mark.parametrize("job_count", [0, 2, 5])
def test_lists_jobs_from_all_pages(ctx, monkeypatch, job_count):
    jobs = [{"id": key} for key in range(job_count)]

    def get_page(_ctx, _method, offset, **_options):
        return {"jobs": jobs[offset : offset + 2], "hasMore": offset + 2 < job_count}

    monkeypatch.setattr(cli, "call_gateway_rpc", get_page)
    assert list_host_jobs(ctx) == jobs
