"""Adapters that are chosen per request, on the Triton kernels."""

import peft
import pytest

from rollserve_engine.generation.engine import Engine
from rollserve_engine.protocol.generate import Generate
from rollserve_engine.protocol.sampling_params import SamplingParams
from tests.gpu.loading import IDS, load
from tests.runners.test_lora import ENDS, VARIED, adapters_of, held
from tests.support.checkpoints import SERVED, assert_greedy, save_tiny, transformers_model
from tests.support.gpu import HAS_GPU
from tests.support.in_process import run_steps, tokens_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
LENGTH = 20 if HAS_GPU else 4


@pytest.mark.parametrize("runner", ["fused", "flat"])
def test_a_mixed_batch_gives_pefts_tokens(tmp_path, triton, runner):
    path = save_tiny(tmp_path, *SERVED["llama"])
    backend = load(path, lora=True, runner=runner, prefill_tokens=32)
    assert f"{runner} runner, Triton kernels" in backend.description
    adapters, engine = [None, *(held(backend, folder) for folder in adapters_of(path, {}, ENDS))], Engine(backend, 4)
    for index, adapter in enumerate(adapters):
        engine.add(Generate(index, IDS, SamplingParams(LENGTH, adapter=adapter, ignore_eos=True, **VARIED)))
    events = run_steps(engine)
    for index, adapter in enumerate(adapters):
        model = transformers_model(path)
        model = peft.PeftModel.from_pretrained(model, adapter.folders[0]) if adapter else model
        assert_greedy(model, IDS, tokens_of(events, index), LENGTH, eos_token_id=None, **VARIED)
    assert len({tuple(tokens_of(events, index)) for index in range(len(adapters))}) == len(adapters)
