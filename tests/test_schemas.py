"""Which schemas are within the limits."""

import pytest
from pydantic import BaseModel

from agentspec.core.schemas import excess_in
from tests.support.schemas import chain, defined, doubling, to


class Tree(BaseModel):
    parent: "Tree | None"
    children: list["Tree"]


ANCHORED = {
    "$ref": "#a0",
    "$defs": {f"d{n}": {"$anchor": f"a{n}", "items": {"$ref": f"#a{n + 1}"}} for n in range(999)},
}
WIDE = {
    "properties": {f"p{n}": to(n) for n in range(2000)},
    "$defs": {f"d{n}": {"items": to(2000)} for n in range(2000)},
}
WIDE["$defs"]["d2000"] = {}


@pytest.mark.parametrize(
    "schema",
    [{}, Tree.model_json_schema(), {"items": {"$ref": "#"}}, chain(100), doubling(8), WIDE, {"$ref": "#/absent"}],
)
def test_real_shapes_are_within_them(schema):
    assert excess_in(schema) is None


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (chain(1000), "500 levels deep"),
        (chain(1000, last={"items": to(0)}), "500 levels deep"),
        (defined(to, 1000), "500 levels deep"),
        (ANCHORED, "500 levels deep"),
        (doubling(40), "10,000 definitions"),
        (defined(to, 2, last=to(0)), "without end"),
    ],
)
def test_an_excess_is_named(schema, words):
    assert words in excess_in(schema)
