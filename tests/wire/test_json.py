"""Numbers keep their value, and streamed text is known for an object exactly when it is one."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentspec.adapters.wire import chat
from agentspec.core.jsontext import dumps, loads, object_or_none
from agentspec.core.streamed_text import StreamedJsonBuffer

numbers = st.from_regex(r"-?(0|[1-9][0-9]{0,25})(\.[0-9]{1,25})?([eE][-+]?[0-9]{1,3})?", fullmatch=True)


@given(numbers, st.sampled_from(['{"a":%s}', '{"a":\n\t%s}', "[%s]", '["\\ud83d", {"a": [], "b": %s}]']))
def test_a_number_keeps_its_value(number, document):
    text = document % number
    assert json.loads(dumps(loads(text)), parse_float=Decimal) == json.loads(text, parse_float=Decimal)


@pytest.mark.parametrize("number", ["0.69999999999999996", "0.7000000000000000000001"])
def test_a_setting_with_too_many_digits_is_still_a_number(number):
    body = loads(f'{{"model": "m", "messages": [{{"role": "user"}}], "temperature": {number}}}')
    assert chat.CODEC.read_request(body).sampling.temperature == 0.7


objects = st.recursive(st.text('{}"\\a', max_size=4), lambda inner: st.dictionaries(st.text('}"\\', max_size=2), inner))


@given(objects, st.sampled_from(["", " ", "}", "{}"]), st.integers(1, 5))
def test_an_object_is_seen_at_the_piece_that_completes_it(value, after, size):
    text, streamed = json.dumps(value) + after, StreamedJsonBuffer()
    for start in range(0, len(text), size):
        streamed.add(text[start : start + size])
        assert streamed.is_object == (object_or_none(text[: start + size]) is not None)
