"""Writes the body of a request so that its model accepts it.

A codec says what the client asked for. The step here then changes what the model's profile refuses, whether the
request was translated or not. It never edits a value in place, since that may be the client's own.
"""

from agentspec.adapters.fitting import chat_body, messages_body, openai_body
from agentspec.adapters.fitting.families import profile_of, provider_at
from agentspec.adapters.wire.protocol import Codec, TargetModel
from agentspec.adapters.wire.servers import server_of
from agentspec.config import RemoteModelSettings
from agentspec.core.jsontext import Json
from agentspec.core.request import Request


def target_of(entry: RemoteModelSettings, requested_model: str) -> TargetModel:
    """Return the model that an entry sends a request to. Its `family` overrides what its name suggests."""
    model = entry.model or requested_model
    known_as = entry.family or model
    return TargetModel(
        model,
        entry.max_tokens,
        server_of(entry.server, entry.url, known_as, entry.provider),
        entry.cache_hints,
        entry.cache_seconds,
        profile_of(known_as, entry.server or entry.provider or provider_at(entry.url)),
    )


def fitted_body(codec: Codec, request: Request, target: TargetModel) -> Json:
    """Write a request in the codec's protocol, without what the target would refuse."""
    body = codec.write_request(request, target)
    match codec.name:
        case "chat":
            return chat_body.fitted(body, request, target)
        case "messages":
            return messages_body.fitted(body, target.profile)
        case "responses":
            return openai_body.fitted_responses(body, target.profile)
    return body
