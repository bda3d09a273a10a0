"""The part `families`: its files of random weights, its verdicts, and a whole run on a tiny hybrid."""

from dataclasses import replace

import pytest
import torch

from benchmarks import suite
from benchmarks.harness import Run
from benchmarks.parts.families import random_file
from benchmarks.parts.families.models import FAMILIES
from benchmarks.parts.families.speed import OURS, PEERS
from benchmarks.parts.families.tokenizer import FIRST_WORD
from benchmarks.prompts import load_vocabulary
from benchmarks.records import Failure, ModelRecord, RunRecords, Sample, Setup
from benchmarks.reporting import families, tables
from benchmarks.reporting.targets import judge
from benchmarks.workspace import Workspace
from rollserve.client.workloads import WORKLOADS
from rollserve_engine.runners.open_checkpoint import open_checkpoint
from tests.benchmarks.test_reporting import JOB, RATE, results_of

HYBRID = FAMILIES["hybrid"].name


def tiny(kind):
    family = FAMILIES[kind]
    sizes = {"layers": 4, "real_layers": 8, "real_vocabulary": 32_768, "width": 256, "mlp_width": 64}
    heads = {"ssm.group_count": 1, "ssm.time_step_rank": 2, "ssm.inner_size": 256} if family.is_hybrid else {}
    return replace(family, **sizes, heads=2, kv_heads=1, own_keys={**family.own_keys, **heads})


def test_the_real_widths_give_the_real_models_sizes():
    def billions(family):
        shapes = replace(family, layers=family.real_layers).tensors.values()
        return round(sum(torch.Size(shape).numel() for shape in shapes) / 1e9, 1)

    assert [billions(family) for family in FAMILIES.values()] == [3.9, 30.5, 4.2]


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_random_model_answers_in_words_with_logits_of_a_usual_spread(tmp_path, kind):
    folder = random_file.prepare(tiny(kind), Workspace(tmp_path))
    checkpoint = open_checkpoint(str(folder.file), False)
    request, _ = WORKLOADS["single"].draw(load_vocabulary(folder.tokenizer_file), 0)
    ids = torch.tensor([checkpoint.open_tokenizer().encode(request.prompt)])
    assert ids.shape == (1, request.prompt_tokens)
    with torch.inference_mode():
        logits = checkpoint.open_for_runner()(ids).logits
    assert 0.8 < logits.std() < 1.2
    assert logits.argmax(-1).min() >= FIRST_WORD
    assert (logits.argmax(-1) == ids).sum() < 2


def test_the_router_spreads_tokens_and_a_step_counts_only_the_chosen_experts(tmp_path):
    folder = random_file.prepare(tiny("mixture"), Workspace(tmp_path))
    model = open_checkpoint(str(folder.file), False).open_for_runner()
    with torch.inference_mode():
        routers = model(torch.arange(300, 316)[None], output_router_logits=True).router_logits
    assert min(len(logits.topk(8).indices.unique()) for logits in routers) > 70  # Chance gives 82 of the 128.
    attention, router, experts = 6 * 128 * 256, 128 * 256, 8 * 3 * 64 * 256
    assert folder.shape.layer_weights == 4 * (attention + router + experts)
    assert folder.step_bytes == 4 * ((attention + experts) * 18 // 32 + router * 4) + 16_384 * 210


def results_on_the_hybrid(*measured):
    results = results_of()
    results.add(ModelRecord(HYBRID, 1, has_targets=False))
    for task, contender, figures in measured:
        results.add(Sample(HYBRID, task, contender, 1, JOB | figures))
    return results


def race(workload):
    peers = [(workload, name, {RATE: rate}) for name, rate in zip(PEERS, (50, 100), strict=True)]
    return lambda value: [(workload, OURS, {RATE: value}), *peers]


def turns(value):
    return [("second turn", OURS, {"first": 100, "second": value})]


CASES = [(race("single"), 120, 119), (race("mixed"), 120, 119), (turns, 10, 11)]


@pytest.mark.parametrize(("target", "case"), list(zip(families.TARGETS, CASES, strict=True)))
def test_each_target_is_judged_at_its_edge_and_no_other_applies(target, case):
    samples, *values = case
    verdicts = [[(one.target, one.met) for one in judge(results_on_the_hybrid(*samples(value)))] for value in values]
    assert verdicts == [[(target, True)], [(target, False)]]


def test_its_tables_stand_apart_from_those_at_4_bits():
    text = tables.render(results_on_the_hybrid(*race("single")(150)))
    assert f"| {HYBRID} | single, against llama.cpp | ≥ 1.2x | met: 1.50x (150.0 / 100.0 tokens/s) |" in text
    assert "at 4 bits" not in text


@pytest.mark.slow
def test_a_whole_run_on_a_tiny_hybrid(tmp_path):
    run = Run(Workspace(tmp_path), RunRecords(), 2, [OURS], list(WORKLOADS.values()), "")
    suite.run_suite(run, ["families"], [], [], 1, families=[tiny("hybrid")])
    assert run.results.all(Failure) == []
    assert "fused runner" in run.results.all(Setup)[0].backend
    assert [len(run.results.samples(HYBRID, task)) for task in ("single", "mixed", "second turn")] == [2, 1, 2]
