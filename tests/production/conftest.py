import httpx
import pytest

from tests.gateway.conftest import PATHS
from tests.policies.conftest import models  # noqa: F401

HI = [{"role": "user", "content": "Hi"}]


def remote(name, url, kind="openai", **settings):
    more = "".join(f"{setting} = {value}\n" for setting, value in settings.items())
    return f'[models.{name}]\nkind = "{kind}"\nmodel = "{name}"\nbase_url = "{url}"\n{more}'


def reviewing(url, **settings):
    review = 'kind = "review"\nweak = "weak"\nstrong = "strong"\nread_only = ["cat"]\ngovernor = false\nsample = 0\n'
    more = "".join(f"{setting} = {value}\n" for setting, value in settings.items())
    return f"{remote('weak', url)}{remote('strong', url)}[models.agent]\n{review}{more}"


def body_for(client, model, **fields):
    turns = {"input": HI} if client == "responses" else {"messages": HI, "max_tokens": 99}
    return {"model": model} | turns | fields


@pytest.fixture(scope="session")
def http():
    with httpx.Client(timeout=60) as client:
        yield client


@pytest.fixture
def ask(http):
    def send(proxy, model="agent", client="chat", headers=None, **fields):
        return http.post(proxy.url + PATHS[client], json=body_for(client, model, **fields), headers=headers)

    return send
