"""A swarm server's blocks and sessions, and the client's head, with no network between them."""

import asyncio
import json
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from rollserve_engine.backends.petals.model.blocks import load_blocks
from rollserve_engine.backends.petals.model.ends import load_ends
from rollserve_engine.backends.petals.model.forward import record_reference
from rollserve_engine.backends.petals.server.sessions import Refused, Sessions
from rollserve_engine.generation.backend import LoadError
from rollserve_engine.metadata.petals import block_of
from tests.support.checkpoints import GROUPED, rope, save_tiny, transformers_model

CPU, BLOCKS, WIDTH = torch.device("cpu"), range(1, 3), GROUPED["hidden_size"]
LLAMA3 = GROUPED | {"num_hidden_layers": 4}
LLAMA3 |= rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """It lacks the shards of blocks 0 and 3."""
    whole, folder = save_tiny(tmp_path_factory.mktemp("whole"), "llama", LLAMA3), tmp_path_factory.mktemp("part")
    transformers_model(whole).save_pretrained(folder, max_shard_size="20KB")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    unused = set(shards.values()) - {shard for name, shard in shards.items() if block_of(name) in (None, *BLOCKS)}
    assert unused
    for shard in unused:
        (folder / shard).unlink()
    return folder


@pytest.fixture(scope="module")
def reference(path):
    return record_reference(path, BLOCKS)


@pytest.fixture(scope="module")
def sessions(path, reference):
    return Sessions(load_blocks(path, reference, BLOCKS.start, BLOCKS, CPU, 1), 1024, 512)


def states(length, seed=0, rows=1):
    return torch.randn(rows, length, WIDTH, generator=torch.Generator().manual_seed(seed))


async def alone(sessions, given, blocks=BLOCKS):
    with sessions.open(blocks, given.shape[1], len(given)) as session:
        return await session.step(given)


def test_a_block_that_computes_something_else_is_refused(path, reference):
    config = deepcopy(reference.config)
    config["rope_parameters"]["rope_type"] = "default"
    with pytest.raises(LoadError, match=r"the output of block 1 differs from transformers' by \d"):
        load_blocks(path, replace(reference, config=config), BLOCKS.start, BLOCKS, CPU, 1)


def test_a_head_that_computes_something_else_is_refused(path):
    ends = record_reference(path)
    with pytest.raises(LoadError, match="the output of the head differs from transformers'"):
        load_ends(path, replace(ends, config=ends.config | {"rms_norm_eps": 0.1}), CPU, 1)


def test_the_signature_tells_models_of_one_shape_apart(path, reference, tmp_path):
    assert record_reference(path).signature == reference.signature
    assert reference.why_not_stock
    other_window = save_tiny(tmp_path / "window", "mistral", LLAMA3 | {"sliding_window": 9})
    tuned = transformers_model(other_window).requires_grad_(False)
    tuned.get_input_embeddings().weight.mul_(1.01)
    tuned.save_pretrained(tmp_path / "tuned")
    assert len({record_reference(folder).signature for folder in (path, other_window, tmp_path / "tuned")}) == 3


def test_concurrent_steps_are_batched_and_change_no_bit(sessions):
    async def run():
        inputs = [(states(1 + seed, seed), BLOCKS[seed == 3 :]) for seed in range(8)]
        expected = [await alone(sessions, *one) for one in inputs]
        with ExitStack() as opened:
            long = opened.enter_context(sessions.open(BLOCKS, 256))
            steps = [opened.enter_context(sessions.open(blocks, 16)).step(given) for given, blocks in inputs]
            before = sessions.batcher.forwards
            _, *together = await asyncio.gather(long.step(states(256)), *steps)
        assert all(map(torch.equal, together, expected))
        assert sessions.batcher.forwards - before < len(inputs)

    asyncio.run(run())


def test_what_was_taken_back_or_left_by_another_session_leaves_no_trace(sessions):
    async def run():
        given = states(300)
        expected = await alone(sessions, given)
        await alone(sessions, torch.full_like(given, torch.nan))
        with sessions.open(BLOCKS, 300) as session:
            first = await session.step(given[:, :13])
            await session.step(torch.full((1, 9, WIDTH), torch.nan))
            session.rewind(13)
            rest = [await session.step(part) for part in given[:, 13:].split([1, 286], 1)]
        assert torch.equal(torch.cat([first, *rest], 1), expected)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda sessions, _: sessions.open(BLOCKS, 513).__enter__(), "Cannot allocate KV cache for 513 .* max = 512"),
        (lambda sessions, _: sessions.open(BLOCKS, 512, 2).__enter__(), "Could not allocate"),
        (lambda _, session: asyncio.run(session.step(states(17))), "Maximum length exceeded"),
        (lambda _, session: asyncio.run(session.step(states(1)[..., 1:])), "expected floats of the shape"),
        (lambda _, session: asyncio.run(session.step(states(1, rows=2))), "expected floats of the shape"),
        (lambda _, session: session.rewind(1), "cannot go back to position 1"),
        (lambda _, session: session.reorder([1]), "hypo_ids must be"),
    ],
)
def test_a_clients_mistake_is_named_and_costs_no_cache(sessions, mistake, message):
    with pytest.raises(Refused, match=message), sessions.open(BLOCKS, 16) as session:
        mistake(sessions, session)
    assert sessions.free_tokens == 1024
