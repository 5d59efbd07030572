import json
import shutil

import pytest

from agentspec.adapters.backends.local.loading import LocalModelLoader
from agentspec.adapters.backends.local.planning import plan_models
from agentspec.assembly import open_store
from agentspec.config import Config, LocalModelSettings
from agentspec.core.errors import SetupError
from agentspec.core.reply import fold
from agentspec.core.request import Request, SamplingSettings
from agentspec.engine.drafting.small_model import DraftModelSource
from agentspec.engine.hub import find_checkpoint
from tests.support.models import SMALL_MODEL
from tests.support.templates import ASK


@pytest.fixture
async def loader(tmp_path):
    config = Config(state_dir=str(tmp_path / "state"), kv_disk_size=0)
    yield LocalModelLoader(config, store := open_store(config))
    await store.aclose()


async def test_a_draft_model_drafts_fresh_text_and_changes_none_of_it(loader, monkeypatch):
    monkeypatch.setattr(DraftModelSource, "seconds", lambda *_: 0)  # a model as large as its target would never pay
    replies = []
    for options in ({"speculate": False}, {"draft_model": SMALL_MODEL}):
        backend = loader.load(plan_models({"m": LocalModelSettings(model=SMALL_MODEL, device="cpu", **options)})["m"])
        request = Request("m", ASK, max_tokens=30, sampling=SamplingSettings(temperature=0, logit_bias={2: -100}))
        replies.append(fold([event async for event in backend.stream(request)]))
        await backend.aclose()
    assert replies[0].parts == replies[1].parts
    assert replies[1].finish.usage.accepted_tokens > 8


def test_a_draft_model_of_another_vocabulary_is_refused(tmp_path):
    other = shutil.copytree(find_checkpoint(SMALL_MODEL).folder, tmp_path / "other", symlinks=False)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["cat"], words["dog"] = words["dog"], words["cat"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match="has another vocabulary"):
        plan_models({"m": LocalModelSettings(model=SMALL_MODEL, draft_model=str(other))})
