"""Chat from a GGUF file alone: its tokenizer and template, the commands that take its path, and the Hub."""

import json
import re
import threading
from contextlib import suppress
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType
from huggingface_hub import constants
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from agentspec.adapters.backends.local.prompt import PromptBuilder
from agentspec.adapters.backends.local.tokenizer import read_tokenizer, template_sources
from agentspec.adapters.backends.local.vocabulary import Vocabulary
from agentspec.cli import main
from agentspec.config.command_line import entry_for
from agentspec.config.file import load_config
from agentspec.core.errors import SetupError
from agentspec.engine.gguf import hub
from agentspec.engine.hub import fetch_weights, find_checkpoint
from tests.support.gguf_files import add_tokenizer, write_gguf
from tests.support.models import LLAMA3_ROPE, SHAPE, SMALL_MODEL

COMMIT = "1" * 40
TEXTS = [
    Path(__file__).read_text(),
    "<|im_start|>user\nIt's   12345.6 in  2026,\n\n\t 7 CAFÉS, 猫 🙂<|im_end|>\n<|endoftext|> [PAD49152]",
]


def tiny_model(vocabulary=203, **changes):
    shape = SHAPE | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": vocabulary}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **shape | changes))


@pytest.fixture(scope="module")
def original():
    return read_tokenizer(find_checkpoint(SMALL_MODEL))


@pytest.fixture(scope="module")
def chat_file(tmp_path_factory, original):
    def describe(writer):
        add_tokenizer(writer, original, "smollm", padding=8)
        writer.add_float32("general.sampling.temp", 0.5)

    path = tmp_path_factory.mktemp("gguf") / "chat.gguf"
    return write_gguf(path, tiny_model(len(original) + 8), lambda name: Kind.Q4_0, describe)


def test_the_tokenizer_template_and_stop_tokens_are_the_originals(chat_file, original):
    checkpoint = find_checkpoint(str(chat_file))
    tokenizer = read_tokenizer(checkpoint)
    published = Tokenizer.from_file(str(find_checkpoint(SMALL_MODEL).folder / "tokenizer.json"))
    assert tokenizer(TEXTS).input_ids == [published.encode(text).ids for text in TEXTS]
    assert tokenizer.get_vocab() == original.get_vocab()
    assert template_sources(checkpoint, tokenizer) == (original.chat_template,) * 2
    assert PromptBuilder(checkpoint).end_tokens == set(original.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))
    assert checkpoint.generation["do_sample"]
    assert checkpoint.generation["temperature"] == 0.5


def small_tokenizer(tmp_path, kind, tokens, describe):
    def with_tokens(writer):
        writer.add_tokenizer_model(kind)
        writer.add_token_list(list(tokens))
        writer.add_token_types(list(tokens.values()))
        writer.add_bos_token_id(0)
        describe(writer)

    checkpoint = find_checkpoint(str(write_gguf(tmp_path / "model.gguf", tiny_model(), describe=with_tokens)))
    return checkpoint, read_tokenizer(checkpoint)


def test_the_pre_tokenizers_name_decides_bos_whole_words_and_normalisation(tmp_path):
    control = "<\uff5cbegin\u2581\uff5c>"  # as DeepSeek spells them
    tokens = {control: TokenType.CONTROL} | dict.fromkeys(["a", "b", "ab", "aba", "Ã", "©"], TokenType.NORMAL)

    def vocabulary(pre):
        def describe(writer):
            writer.add_tokenizer_pre(pre)
            writer.add_token_merges(["a b"])

        return Vocabulary("m", small_tokenizer(tmp_path, "gpt2", tokens, describe)[1].backend_tokenizer)

    assert vocabulary("llama-bpe").encode_document("aba") == [0, 4]
    assert vocabulary("qwen2").encode_document(f"aba{control}e\u0301") == [3, 1, 0, 5, 6]
    with pytest.raises(SetupError, match="pre-tokenizer chameleon"):
        vocabulary("chameleon")


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    tokens = {"<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL, "<unk>": TokenType.UNKNOWN, "<0x21>": TokenType.BYTE}
    tokens |= dict.fromkeys(["▁", "a", "b", "▁a", "ab"], TokenType.NORMAL)
    template = "plain"

    def describe(writer):
        writer.add_token_scores([0.0] * 7 + [-2.0, -1.0])
        writer.add_chat_template([{"name": "default", "template": template}, {"name": "tool_use", "template": "tools"}])

    checkpoint, tokenizer = small_tokenizer(tmp_path, "llama", tokens, describe)
    assert Vocabulary("m", tokenizer.backend_tokenizer).encode_document("ab a!</s>") == [0, 4, 8, 7, 3, 1]
    assert template_sources(checkpoint, tokenizer) == ("plain", "tools")
    assert tokenizer.encode("</s>b", add_special_tokens=False) == [1, 4, 6]
    template = "[INST] "
    mistral = small_tokenizer(tmp_path, "llama", tokens, describe)[1]
    assert mistral.encode("</s> b", add_special_tokens=False) == [1, 4, 6]
    with pytest.raises(SetupError, match="tokenizer of the kind rwkv"):
        small_tokenizer(tmp_path, "rwkv", tokens, describe)


def test_a_path_is_taken_by_the_commands_and_from_beside_a_config(chat_file, tmp_path, capsys):
    assert entry_for("gpt-2.gguf") == {"kind": "local", "model": "gpt-2.gguf"}
    link = tmp_path / "link.gguf"
    link.symlink_to(chat_file)
    config = tmp_path / "agentspec.toml"
    config.write_text('state_dir = "state"\n[models.m]\nkind = "local"\nmodel = "link.gguf"\ndevice = "cpu"')
    assert load_config(config).models["m"].model == str(link)
    assert main(["doctor", "--config", str(config)]) == 0
    assert re.search(r"link\.gguf\s+in\s+its\s+own\s+mix", capsys.readouterr().out)


class HubHandler(BaseHTTPRequestHandler):
    """Serves the repository owner/repo from a folder, as the Hub does."""

    def do_GET(self):
        folder = self.server.folder
        if self.path == "/api/models/owner/repo":
            siblings = [{"rfilename": path.relative_to(folder).as_posix()} for path in folder.rglob("*.gguf")]
            return self.answer(200, json.dumps({"id": "owner/repo", "sha": COMMIT, "siblings": siblings}).encode())
        name = re.fullmatch(r"/owner/repo/resolve/\w+/(.+)", self.path)
        if name is None:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (folder / name[1]).is_file():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = (folder / name[1]).read_bytes()
        headers = {"ETag": sha256(content).hexdigest()}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.takes_ranges:
            return self.answer(206, content[int(span[1]) : int(span[2]) + 1], headers)
        return self.answer(200, content, headers)

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content), "X-Repo-Commit": COMMIT} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(content)
            with suppress(ConnectionError):
                self.wfile.write(content)

    def log_message(self, *unused):
        pass


@pytest.fixture
def repository(tmp_path, monkeypatch):
    folder = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    model = tiny_model(2048, head_dim=64, rope_parameters=dict(LLAMA3_ROPE))
    write_gguf(folder / "m-Q4_0.gguf", model, lambda name: Kind.Q4_0)
    write_gguf(folder / "m-BF16.gguf", model, lambda name: Kind.BF16)
    write_gguf(folder / "Q8_0" / "m-Q8_0.gguf", model, lambda name: Kind.Q8_0, split_max_tensors=12)
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        vars(server).update(folder=folder, sent=0, takes_ranges=True)
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hub, "_HEADER_SIZES", (500, 4000))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_on_the_hub_is_planned_from_its_headers_and_then_fetched(repository, monkeypatch):
    local = find_checkpoint(str(repository.folder / "Q8_0"))
    checkpoint = find_checkpoint("owner/repo:q8_0")
    assert checkpoint.spec == local.spec
    assert repository.sent < 12_000
    fetch_weights(checkpoint)
    assert checkpoint.weights_digest() == local.weights_digest()

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = find_checkpoint("owner/repo:Q8_0")
    fetch_weights(offline)
    assert offline.files == checkpoint.files
    with pytest.raises(SetupError, match="Could not fetch the GGUF files of owner/repo"):
        find_checkpoint("owner/repo:Q4_0")


def test_a_file_on_the_hub_is_named_or_else_the_choices_are(repository):
    repository.takes_ranges = False
    local = find_checkpoint(str(repository.folder / "m-Q4_0.gguf"))
    for name in ("owner/repo:m-Q4_0.gguf", "owner/repo/m-Q4_0.gguf"):
        assert find_checkpoint(name).spec == local.spec
    for name in ("owner/repo", "owner/repo:F16", "owner/repo:Q4"):
        with pytest.raises(SetupError, match=r"one of Q8_0/m-Q8_0-00001-of-00002\.gguf, m-BF16\.gguf, m-Q4_0\.gguf"):
            find_checkpoint(name)
    with pytest.raises(SetupError, match="owner/other is neither a folder nor a model"):
        find_checkpoint("owner/other:Q4_0")
