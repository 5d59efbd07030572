"""Azure, Bedrock and Vertex get what their official SDKs send to the same mock."""

import base64
import hashlib
import hmac
import json
import re
import struct
import subprocess
import sys
import zlib
from urllib.parse import quote

import anthropic
import openai
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from agentspec.config import Config
from agentspec.core.errors import SetupError
from agentspec.doctor import examine
from tests.providers.cloud_rig import HI, chat, mock, no_real_cloud, serve  # noqa: F401
from tests.support.providers import Say

ARN = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-opus-5-5-v1:0"
BEDROCK = {"kind": "anthropic", "provider": "bedrock", "region": "us-east-1"}
VERTEX = {"kind": "anthropic", "provider": "vertex", "region": "us-east5", "project": "acme"}
AWS_SECRET = "dummy-secret-access-key"
each_mode = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def frame(payload, **headers):
    encoded = b""
    for name, value in headers.items():
        label = f":{name.replace('_', '-')}".encode()
        encoded += bytes([len(label)]) + label + struct.pack(">BH", 7, len(value)) + value.encode()
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(encoded) + len(data), len(encoded))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + encoded + data
    return message + struct.pack(">I", zlib.crc32(message))


def send_frames(call, data):
    call.begin_stream(content_type="application/vnd.amazon.eventstream")
    call.send(*(data[at : at + 37] for at in range(0, len(data), 37)), b"")


def claude(call):
    events = Say("Hello there.").events("messages")
    if call.path.endswith("/invoke-with-response-stream"):
        chunks = [{"bytes": base64.b64encode(json.dumps(event).encode()).decode()} for event in events]
        send_frames(call, b"".join(frame(chunk, message_type="event", event_type="chunk") for chunk in chunks))
    elif call.path.endswith(":streamRawPredict"):
        call.stream(*events)
    elif "count-tokens" in call.path:
        call.answer({"input_tokens": 42})
    else:
        call.answer(Say("Hello there.").whole("messages"))


def ask_claude(client, model, stream):
    reply = client.beta.messages.create(model=model, max_tokens=99, messages=HI, betas=["one", "two"], stream=stream)
    if stream:
        return "".join(event.delta.text for event in reply if event.type == "content_block_delta")
    return reply.content[0].text


def assert_last_two_match(mock):
    official, ours = mock.calls[-2:]
    assert ours.path == official.path
    assert ours.body == official.body
    for name in ("authorization", "api-key", "x-api-key", "anthropic-beta", "anthropic-version", "content-type"):
        assert ours.headers[name] == official.headers[name], name


@pytest.fixture
def bedrock_key(mock, monkeypatch):
    mock.script = claude
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "dummy-bedrock-key")


@each_mode
def test_bedrock_gets_what_its_sdk_sends(serve, mock, bedrock_key, stream):
    official = anthropic.AnthropicBedrock(aws_region="us-east-1", base_url=mock.url)
    for client in (official, serve(**BEDROCK).anthropic()):
        assert ask_claude(client, ARN, stream) == "Hello there."
    assert_last_two_match(mock)


def expected_signature(call):
    """Compute SigV4 from the request as it arrived."""
    scope, names = re.search(r"Credential=\w+/(\S+), SignedHeaders=(\S+),", call.headers["authorization"]).groups()
    headers = "".join(f"{name}:{call.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(["POST", quote(call.path), "", headers, names, hashlib.sha256(call.raw).hexdigest()])
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    key = f"AWS4{AWS_SECRET}".encode()
    for part in [*scope.split("/"), "\n".join(["AWS4-HMAC-SHA256", call.headers["x-amz-date"], scope, digest])]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


@each_mode
def test_bedrock_is_signed_as_its_sdk_signs(serve, mock, monkeypatch, stream):
    mock.script = claude
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDDUMMY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", AWS_SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    sdk = anthropic.AnthropicBedrock(aws_region="us-east-1", base_url=mock.url)
    for client in (sdk, serve(**BEDROCK).anthropic()):
        assert ask_claude(client, ARN, stream) == "Hello there."
    official, ours = mock.calls
    assert (ours.path, ours.body) == (official.path, official.body)
    # The SDK also signs headers of its own, so the two signatures differ, and one verifier must accept both.
    for call in (official, ours):
        day = call.headers["x-amz-date"][:8]
        credential, names, signature = call.headers["authorization"].split(", ")
        assert credential == f"AWS4-HMAC-SHA256 Credential=AKIDDUMMY/{day}/us-east-1/bedrock/aws4_request"
        assert {"content-type", "host", "x-amz-date", "x-amz-security-token"} <= set(re.split("[=;]", names))
        assert signature == f"Signature={expected_signature(call)}"
        assert call.headers["x-amz-security-token"] == "dummy-session-token"


def test_bedrock_signs_with_sigv4_for_a_client_of_another_protocol(serve, mock, monkeypatch):
    mock.script = claude
    proxy = serve(**BEDROCK, model=ARN)
    assert "botocore found no AWS credentials" in chat(proxy).text
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDDUMMY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", AWS_SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    assert chat(proxy).json()["choices"][0]["message"]["content"] == "Hello there."
    (call,) = mock.calls
    assert "/us-east-1/bedrock/aws4_request" in call.headers["authorization"]
    assert call.headers["authorization"].endswith(f"Signature={expected_signature(call)}")
    assert call.headers["x-amz-security-token"] == "dummy-session-token"
    assert call.body["anthropic_version"] == "bedrock-2023-05-31"

    mock.script = lambda call: call.answer({"message": f"Bad: {call.headers['x-amz-security-token']}"}, 403)
    assert chat(proxy).json()["error"]["message"] == "Bad: [key]"
    assert len(mock.calls) == 3


@pytest.mark.parametrize(
    ("data", "status", "text"),
    [
        (frame({"message": "Slow down."}, message_type="exception", exception_type="throttlingException"), 429, "Slow"),
        (frame({}, message_type="event")[:-1] + b"?", 502, "not a valid event stream"),
    ],
    ids=["exception", "checksum"],
)
def test_a_bad_frame_is_an_error(serve, mock, bedrock_key, data, status, text):
    mock.script = lambda call: send_frames(call, data)
    reply = chat(serve(**BEDROCK))
    assert reply.status_code == status
    assert text in reply.text


def test_bedrock_is_not_sent_a_malformed_model_or_a_count(serve, mock, bedrock_key):
    proxy = serve(**BEDROCK)
    assert "is not the id of a model" in chat(proxy, model="..").text
    assert proxy.anthropic().messages.count_tokens(model="m", messages=HI).input_tokens > 0
    assert mock.calls == []


@pytest.fixture
def service_account(mock, tmp_path, monkeypatch):
    key = rsa.generate_private_key(65537, 1024)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    account = {"type": "service_account", "project_id": "acme", "client_email": "dummy@acme.example"}
    account |= {"private_key": pem.decode(), "token_uri": f"{mock.url}/token"}
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))

    def last_for(seconds):
        token = {"access_token": "dummy-google-token", "expires_in": seconds}
        mock.script = lambda call: call.answer(token) if call.path == "/token" else claude(call)

    return last_for


def test_vertex_gets_what_its_sdk_sends(serve, mock, service_account):
    service_account(3600)
    ours = serve(**VERTEX).anthropic()
    ask_claude(ours, "m", False)
    official = anthropic.AnthropicVertex(
        region="us-east5", project_id="acme", access_token="dummy-google-token", base_url=f"{mock.url}/v1"
    )
    for stream in (False, True):
        for client in (official, ours):
            assert ask_claude(client, "claude-opus-5-5@20260901", stream) == "Hello there."
        assert_last_two_match(mock)
    for client in (official, ours):
        assert client.messages.count_tokens(model="claude-opus-5-5", messages=HI).input_tokens == 42
    assert_last_two_match(mock)
    assert [call.path for call in mock.calls].count("/token") == 1


def test_a_google_token_near_its_end_is_renewed(serve, mock, service_account):
    service_account(30)
    proxy = serve(**VERTEX)
    assert [chat(proxy).status_code, chat(proxy).status_code] == [200, 200]
    assert [call.path for call in mock.calls].count("/token") == 2


def test_azure_gets_what_its_sdks_send(serve, mock, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "dummy-azure-key")
    official = openai.AzureOpenAI(azure_endpoint=mock.url, api_version="2024-10-21")
    address = f"{mock.url}/openai/deployments/prod?api-version=2024-10-21"
    for client in (official, serve(kind="openai", provider="azure", base_url=address).openai()):
        client.chat.completions.create(model="prod", messages=HI)
    official_call, our_call = mock.calls
    assert (our_call.path, our_call.body) == (official_call.path, official_call.body)
    assert our_call.headers["api-key"] == official_call.headers["api-key"] == "dummy-azure-key"

    assert chat(serve(kind="responses", provider="azure")).status_code == 200
    assert mock.calls[-1].path == "/openai/v1/responses"


def test_azure_without_a_key_signs_in_to_entra(serve, mock, tmp_path):
    proxy = serve(kind="openai", provider="azure")
    assert "az login" in chat(proxy).text
    token = {"accessToken": "eyJdummy.entra.token", "expires_on": 4_000_000_000}
    (tmp_path / "az").write_text(f"#!/bin/sh\necho \"$@\" >> {tmp_path}/asked\necho '{json.dumps(token)}'\n")
    (tmp_path / "az").chmod(0o755)
    assert [chat(proxy).status_code, chat(proxy).status_code] == [200, 200]
    assert mock.calls[-1].headers["authorization"] == "Bearer eyJdummy.entra.token"
    assert (tmp_path / "asked").read_text().count("https://ai.azure.com") == 1


def test_an_azure_client_can_point_at_the_proxy(serve, mock):
    def client(kind, **options):
        return openai.AzureOpenAI(azure_endpoint=serve(kind=kind).url, api_key="client", api_version="1", **options)

    reply = client("openai", azure_deployment="prod").chat.completions.create(model="other", messages=HI)
    assert reply.choices[0].message.content == "ok"
    assert (mock.calls[-1].path, mock.received["model"]) == ("/v1/chat/completions", "prod")
    assert client("responses").responses.create(model="m", input="hi").output_text == "ok"
    assert mock.calls[-1].path == "/v1/responses"


@pytest.mark.parametrize(
    ("entry", "module"),
    [(BEDROCK, "botocore"), (VERTEX, "google.auth"), ({"kind": "openai", "provider": "azure"}, "azure.identity")],
)
def test_a_missing_library_is_named_with_its_install_line(serve, monkeypatch, entry, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=re.escape(f'pip install ".[{entry["provider"]}]"')):
        serve(**entry)


def test_no_cloud_library_is_imported_at_the_start():
    libraries = "{'botocore', 'azure.identity', 'google.auth'}"
    code = f"import sys, agentspec.assembly; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_doctor_checks_the_sign_in(mock, tmp_path, monkeypatch, capsys):
    config = Config(state_dir=str(tmp_path / "state"), models={"m": BEDROCK | {"base_url": mock.url}})
    with pytest.raises(SetupError):
        examine(config)
    assert "botocore found no AWS credentials" in capsys.readouterr().out
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "dummy-bedrock-key")
    examine(config)
    assert "it has the key in AWS_BEARER_TOKEN_BEDROCK" in capsys.readouterr().out
