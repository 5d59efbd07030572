import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.policies.conftest import calling, post, said
from tests.support.providers import Say
from tests.support.proxy import eventually, serving
from tests.support.upstream import Call, Upstream

KEY = "sk-the-upstreams-own-key"
AGENT = """
import json, sys
import agentspec, openai
from opentelemetry import trace

if sys.argv[2] == "traced":
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))

client = agentspec.wrap(openai.OpenAI(base_url=sys.argv[1], api_key="sk-the-clients-own-key"))
tools = [{"type": "function", "function": {"name": "cat", "parameters": {"type": "object"}}}]

@agentspec.tool(read_only=True)
def cat(p: str):
    return "The secret recipe."

@agentspec.accelerate(tools=[cat], config="agentspec.toml")
def cook():
    messages = [{"role": "user", "content": "A private question."}]
    with client.chat.completions.stream(model="any", messages=messages, tools=tools) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    function = {"name": "cat", "arguments": call.function.arguments}
    messages += [
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call.id, "content": cat(**json.loads(call.function.arguments))},
    ]
    with trace.get_tracer("own").start_as_current_span("the agent's own"):
        client.chat.completions.create(model="any", messages=messages, tools=tools)

cook()
print(type(trace.get_tracer_provider()).__name__)
"""


class Collector(Call):
    def do_POST(self):  # noqa: N802
        self.server.bytes += (body := self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/v1/traces":
            batch = ExportTraceServiceRequest.FromString(body).resource_spans
            self.server.spans += [span for one in batch for scope in one.scope_spans for span in scope.spans]
        else:
            batch = ExportMetricsServiceRequest.FromString(body).resource_metrics
            self.server.metrics |= {
                metric.name for one in batch for scope in one.scope_metrics for metric in scope.metrics
            }
        self.answer(b"")


@pytest.fixture
def collector(monkeypatch):
    with Upstream() as server:
        server.RequestHandlerClass, server.bytes, server.spans, server.metrics = Collector, b"", [], set()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        yield server


@contextmanager
def reviewing(tmp_path, models, *arguments, **env):
    remote = (
        f'kind = "openai"\nbase_url = "{models.server.url}"\napi_key_env = "KEY"\nprice = {{input = 1, output = 2}}'
    )
    entries = "".join(f'[models.{name}]\nmodel = "{name}"\n{remote}\n' for name in ("weak", "strong"))
    config = (
        f'default = "agent"\n{entries}[models.agent]\nkind = "review"\nweak = "weak"\nstrong = "strong"\nsample = 0'
    )
    with serving(tmp_path, config, *arguments, env={"KEY": KEY} | env) as proxy:
        yield proxy


def run_agent(tmp_path, models, proxy, how):
    models.weak = lambda call: (calling(("cat", {"p": "a"})) if len(call.body["messages"]) == 1 else Say("Soup."))(call)
    (folder := tmp_path / "agent").mkdir(exist_ok=True)
    (folder / "agentspec.toml").write_text('state_dir = "../state"')
    command = [sys.executable, "-c", AGENT, f"{proxy.url}/v1", how]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout


def attributes(span):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in span.attributes}


def outline(spans, parent=b""):
    below = sorted(
        (span for span in spans if span.parent_span_id == parent), key=lambda span: span.start_time_unix_nano
    )
    return [(span.name, *outline(spans, span.span_id)) for span in below]


def test_an_agents_run_is_one_trace_from_the_decorator_to_the_upstream(tmp_path, models, collector):
    with reviewing(tmp_path, models) as proxy:
        run_agent(tmp_path, models, proxy, "traced")
        proxy.process.terminate()
        proxy.process.wait(30)
    spans, draft, request = collector.spans, ("draft weak", ("chat weak",)), "POST /v1/chat/completions"
    assert len({span.trace_id for span in spans}) == 1
    assert outline(spans) == [
        (
            "invoke_agent cook",
            ("step", (request, ("turn agent", draft)), ("execute_tool cat",)),
            ("the agent's own", ("step", (request, ("turn agent", draft, ("review strong", ("chat strong",)))))),
        )
    ]
    assert len(spans) == 15
    calls = sorted((span for span in spans if span.name.startswith("chat")), key=lambda span: span.start_time_unix_nano)
    sent = [call.headers["traceparent"].split("-")[1:3] for call in models.server.calls]
    assert sent == [[span.trace_id.hex(), span.span_id.hex()] for span in calls]

    named = {span.name: attributes(span) for span in sorted(spans, key=lambda span: span.start_time_unix_nano)}
    assert (
        named["chat strong"].items()
        >= {"gen_ai.provider.name": "openai", "gen_ai.usage.cache_read.input_tokens": 80}.items()
    )
    assert (
        named["draft weak"].items() >= {"agentspec.outcome": "accepted", "agentspec.cost": (100 + 2 * 7) / 1e6}.items()
    )
    assert named["execute_tool cat"].items() >= {"gen_ai.tool.name": "cat", "agentspec.outcome": "used"}.items()
    assert "agentspec.saved.cost" in named["turn agent"]
    assert {"gen_ai.client.inference.duration", "agentspec.turns"} <= collector.metrics
    assert not [text for text in (b"private question", b"recipe", b"Soup", b"own-key") if text in collector.bytes]


def test_as_a_library_it_installs_no_provider_and_content_is_on_request(tmp_path, models, collector):
    with reviewing(tmp_path, models, OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true") as proxy:
        assert run_agent(tmp_path, models, proxy, "plain") == "ProxyTracerProvider\n"
        eventually(lambda: len(collector.spans) == 10)
    assert [root[0] for root in outline(collector.spans)] == ["POST /v1/chat/completions"] * 2
    last = attributes([span for span in collector.spans if span.name == "chat weak"][-1])
    assert json.loads(last["gen_ai.input.messages"])[-1]["parts"][0]["response"] == "The secret recipe."
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "Soup."}]
    assert b"own-key" not in collector.bytes


def test_a_collector_that_never_answers_holds_up_neither_a_reply_nor_the_exit(tmp_path, models):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        env |= {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_SCHEDULE_DELAY": "1"}
        with reviewing(tmp_path, models, "--log-format", "json", **env) as proxy:
            replies = [post(proxy) for _ in range(3)]
            assert set(map(said, replies)) == {("accepted", "A draft.")}
            assert post(proxy, messages=1).status_code == 400
            proxy.process.terminate()
            assert proxy.process.wait(20) in (0, -signal.SIGTERM)
    lines = [json.loads(line) for line in proxy.log.read_text().splitlines()]
    requests = [line for line in lines if "status" in line]
    assert [(line["status"], line.get("path")) for line in requests] == [(200, "accepted")] * 3 + [(400, None)]
    assert requests[0]["id"] == replies[0].headers["x-agentspec-request-id"]
    assert requests[0]["trace_id"] == models.server.calls[0].headers["traceparent"].split("-")[1]
