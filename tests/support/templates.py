"""Chat templates on small tokenizers, and replies as a model would write them."""

import json
import re
import shutil
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from agentspec.adapters.backends.local.detokenizer import ReplyDetokenizer
from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.core.events import Finish
from agentspec.core.messages import Message, Text
from agentspec.core.reply import fold
from agentspec.engine.engine import StepOutput
from agentspec.engine.hub import find_checkpoint
from agentspec.engine.sampler import SampledToken, TokenSampler
from agentspec.engine.sequence import Sequence
from tests.support.models import SMALL_MODEL

REAL_TEMPLATES = distribution("trl").locate_file("trl/chat_templates")
CONTROL_TOKEN = r"<[|\uff5c][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>|<[/\\]s>"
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
    return PromptBuilder(SimpleNamespace(name="small", folder=folder, config=checkpoint.config, generation={}))


def save_byte_tokenizer(folder, template, special=(), added=()):
    """A tokenizer with a token for each byte, and for these markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", "<eos>", *special])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def prompter_in(folder, tool_format=None):
    return PromptBuilder(SimpleNamespace(name="tiny", folder=folder, config=None, generation={}), tool_format)


def byte_prompter(template, folder, special=(), added=(), tool_format=None):
    save_byte_tokenizer(folder, template, special, added)
    return prompter_in(folder, tool_format)


@cache
def real_prompter(name):
    """One of trl's templates, with a control token for each marker in it."""
    source = (REAL_TEMPLATES / f"{name}.jinja").read_text()
    # LFM2's first templates write no calls, so only its tokenizer tells their format.
    calls = ["<|tool_call_start|>", "<|tool_call_end|>"] if name.startswith("lfm2") else []
    with tempfile.TemporaryDirectory() as folder:
        return byte_prompter(source, Path(folder), sorted({*re.findall(CONTROL_TOKEN, source), *calls}))


def follows(grammar, tokens):
    """Whether the grammar allows these tokens. It is left after the last that it does."""
    for token in tokens:
        if not grammar.allows([token]):
            return False
        grammar.advance(token)
    return True


def transcribed(prompt_builder, request, text, ending="end_token"):
    """The reply, had the model written this text, or these tokens, as one accepted block."""
    prompt = prompt_builder.prompt(request)
    transcriber = ReplyDetokenizer(request, prompt, prompt_builder)
    tokens = prompt_builder.vocabulary.encode(text) if isinstance(text, str) else text
    picks = [SampledToken(token) for token in tokens]
    if ending == "end_token":
        picks.append(SampledToken(min(prompt_builder.end_tokens)))
    sequence = Sequence(prompt.tokens, TokenSampler(), len(picks))
    events = transcriber.read(StepOutput(sequence, picks, len(picks) - 1, len(picks) - 1, ending))
    return fold([*events, Finish(transcriber.reason, transcriber.usage)])
