import pytest

from clawback import __version__


def test_prints_version(home):
    assert home.run_program("clawback", "--version", now=None).out.split()[-1] == __version__


@pytest.mark.parametrize("arguments", [["--help"], ["lessons", "--help"], ["job", "--help"]])
def test_help_imports_no_heavy_library(home, arguments):
    result = home.run_program("clawback", *arguments, now=None, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Usage:" in result.out
    assert "click" in result.err
    assert [name for name in ("pydantic", "msgspec", "portalocker") if name in result.err] == []
