from schemas.generate import render_schemas
from tests.support.home import REPO


def test_schemas_match_models():
    stored_schemas = {path.name: path.read_text(encoding="utf-8") for path in (REPO / "schemas").glob("*.schema.json")}
    assert stored_schemas == render_schemas(), "Run `python -m schemas.generate`."
