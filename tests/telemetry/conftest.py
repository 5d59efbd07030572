import shutil

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.policies.conftest import models, start  # noqa: F401
from tests.support.proxy import eventually


def program(name):
    return shutil.which(name) or pytest.fail(f"The tests need {name} on PATH. `make test` installs it, or says how.")


def samples(proxy, name, **labels):
    families = text_string_to_metric_families(httpx.get(f"{proxy.url}/metrics").text)
    return [
        one
        for family in families
        for one in family.samples
        if one.name == name and labels.items() <= one.labels.items()
    ]


def metric(proxy, name, **labels):
    return sum(one.value for one in samples(proxy, name, **labels))


def figures(proxy, ready):
    return eventually(lambda: ready(data := httpx.get(f"{proxy.url}/dashboard/data").json()) and data)


def requests_in(data):
    return sum(row["requests"] for row in data["paths"])
