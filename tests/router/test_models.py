import asyncio
from types import SimpleNamespace

import pytest

from cluster.config.settings import Settings
from cluster.errors import Overloaded, SetupError, Unavailable
from protos.control_pb2 import Generations, ModelGeneration
from router import models as module
from router.models import ServedModels

OLD, NEW, BROKEN = (ModelGeneration(id=name, name=name) for name in ("old", "new", "broken"))


@pytest.fixture
async def models(monkeypatch):
    def load(settings, generation):
        if generation == BROKEN:
            raise SetupError("no tokenizer")
        return SimpleNamespace(generation=generation.id, name=generation.name, aliases=())

    monkeypatch.setattr(module, "load_model", load)
    models = ServedModels(Settings(max_queue=1))
    models.follow(Generations(serving=OLD, next=NEW))
    while len(models.state().loaded) < 2:
        await asyncio.sleep(0.001)
    return models


async def test_a_request_that_is_being_tokenised_keeps_its_generation_in_use(models):
    async with models.hold() as held:
        assert not models.answers_to("new")
        models.follow(Generations(serving=NEW, retiring=[OLD], served_names=["old", "new"]))
        assert (held.name, models.current.name) == ("old", "new")
        assert models.state().in_use == ["new", "old"]
    assert models.state().in_use == ["new"]
    assert models.answers_to("old") and models.answers_to("new")


async def test_a_pause_holds_a_bounded_queue_which_then_gets_the_new_model(models):
    async def ask(patience_s=None):
        async with models.hold(patience_s) as model:
            return model.name

    models.follow(Generations(serving=OLD, next=NEW, paused=True))
    with pytest.raises(Unavailable, match="a rollout is replacing"):
        await ask(0.001)
    waiting = asyncio.create_task(ask())
    await asyncio.sleep(0)
    with pytest.raises(Overloaded):
        await ask()
    assert not models.state().in_use
    models.follow(Generations(serving=NEW))
    assert await waiting == "new"


async def test_a_model_that_cannot_be_loaded_is_reported(models):
    fresh = ServedModels(Settings())
    fresh.follow(Generations(serving=BROKEN))
    with pytest.raises(SetupError, match="no tokenizer"):
        await fresh.started()
    assert dict(fresh.state().failures) == {"broken": "no tokenizer"}
