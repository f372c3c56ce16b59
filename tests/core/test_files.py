from concurrent.futures import ThreadPoolExecutor

import pytest

from clawback.core.files import read_text, try_lock, write_text


def test_write_preserves_bytes_mode_and_symlink(ctx):
    (real_path := ctx.workspace / "real.md").write_bytes(b"caf\xe9\r\n")
    real_path.chmod(0o640)
    (link_path := ctx.workspace / "link.md").symlink_to(real_path)
    write_text(ctx, link_path, read_text(link_path) + "more")
    assert (real_path.read_bytes(), real_path.stat().st_mode & 0o777, link_path.is_symlink()) == (
        b"caf\xe9\r\nmore",
        0o640,
        True,
    )


@pytest.mark.parametrize(("held_job", "is_free"), [("sweep", False), ("another job", True)])
def test_try_lock_fails_only_while_same_lock_is_held(ctx, held_job, is_free):
    def acquire_lock():
        with try_lock(ctx, "sweep") as is_acquired:
            return is_acquired

    with ThreadPoolExecutor(1) as pool:
        with try_lock(ctx, held_job) as is_acquired:
            assert (is_acquired, pool.submit(acquire_lock).result()) == (True, is_free)
        assert pool.submit(acquire_lock).result()
