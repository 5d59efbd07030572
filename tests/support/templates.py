"""Each family of tool format, on the small model's tokenizer."""

import shutil
from dataclasses import replace

from agentspec.adapters.backends.local.prompt import Prompter
from agentspec.adapters.backends.local.transcriber import Transcriber
from agentspec.core.events import Finish
from agentspec.core.messages import Message, Text
from agentspec.core.reply import fold
from agentspec.engine.engine import Progress
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.sampler import Pick, Sampler
from agentspec.engine.sequence import Sequence
from tests.support.models import SMALL_MODEL

ASK = (Message("system", (Text("Be brief."),)), Message("user", (Text("Read café."),)))

# Small templates that write calls as each family does, and make the same demands of a history.
TEMPLATES = {
    "hermes": """{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>
{%- if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{{ '<tool_call>\n' + (c.function | tojson) + '\n</tool_call>' }}{% endfor %}{% endfor -%}
<assistant>{% if enable_thinking is false %}<think></think>{% endif %}""",
    "llama3": """ipython{{ date_string or strftime_now('%f') }}{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}
{%- endfor %}<assistant>""",
    "mistral": """{{ tools | tojson }}{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}
{%- if m.role != 'tool' and not m.tool_calls and not loop.changed(m.role) %}{{ raise_exception('turns') }}{% endif %}
{%- if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}
{%- if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}
{%- endfor %}<assistant>""",
}
WRITTEN = {
    "smollm2": '<tool_call>[{"name": "cat", "arguments": {"p": "café"}}]</tool_call>',
    "hermes": '<think>\nEasy.\n</think>\n\n<tool_call>\n{"name": "cat", "arguments": {"p": "café"}}\n</tool_call>',
    "llama3": '{"name": "cat", "parameters": {"p": "café"}}',
    "mistral": '[TOOL_CALLS][{"name": "cat", "arguments": {"p": "café"}}]',
}


def prompter_with(template, folder):
    checkpoint = find_checkpoint(SMALL_MODEL)
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(checkpoint.folder / name, folder)
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return Prompter(replace(checkpoint, folder=folder))


def transcribed(prompter, request, text):
    """The reply, had the model written this text, or these tokens, as one accepted block."""
    prompt = prompter.prompt(request)
    transcriber = Transcriber(request, prompt, prompter)
    tokens = prompter.vocabulary.encode(text) if isinstance(text, str) else text
    picks = [Pick(token) for token in [*tokens, min(prompter.end_tokens)]]
    sequence = Sequence(prompt.tokens, Sampler(), len(picks))
    events = transcriber.read(Progress(sequence, picks, len(picks) - 1, len(picks) - 1, "end_token"))
    return fold([*events, Finish(transcriber.reason, transcriber.usage)])
