"""An entry's `provider` decides what it is sent, whatever its address and its model's name suggest."""

import httpx
import pytest

from agentspec.adapters.fitting.body import target_of
from agentspec.adapters.wire.cache_hints import takes_cache_key
from agentspec.config import RemoteModelSettings
from tests.providers.cloud_rig import HI, chat, mock, no_real_cloud, serve  # noqa: F401

GATEWAY = "https://gateway.example/v1"


@pytest.mark.parametrize(
    ("provider", "model", "server", "takes_key"),
    [
        ("azure", "production", "provider", True),
        ("mistral", "mistral-small-latest", "provider", True),
        ("groq", "qwen/qwen3-32b", "provider", False),
        ("ollama", "gpt-4o", "unknown", False),
        ("openrouter", "openai/gpt-5.6", "provider", True),
        ("openrouter", "qwen/qwen3-32b", "unknown", False),
        (None, "gpt-4o", "provider", True),
    ],
)
def test_a_named_provider_outranks_the_address_and_the_model(provider, model, server, takes_key):
    entry = RemoteModelSettings(kind="openai", provider=provider, base_url=GATEWAY)
    assert target_of(entry, model).server == server
    assert takes_cache_key(GATEWAY, model, provider) == takes_key


def test_azure_behind_a_gateway_gets_a_cache_key_and_no_field_of_an_open_server(serve, mock, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "dummy-azure-key")
    proxy = serve(kind="openai", provider="azure", cache_hints=True)
    chat(proxy, messages=[*HI, {"role": "assistant", "content": "Hello."}, *HI])
    assert mock.received["prompt_cache_key"]
    refusal = httpx.post(f"{proxy.url}/v1/responses", json={"model": "m", "input": "hi", "min_p": 0.1})
    assert refusal.json()["error"]["param"] == "min_p"
