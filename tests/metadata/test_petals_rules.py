import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.config.server import load_server_config
from rollserve.errors import LoadFailed
from rollserve.models.store import locate
from rollserve.planning.placement import Machine
from rollserve.planning.planner import Planner
from rollserve.swarm.addresses import LOOPBACK_PEER
from rollserve_engine.metadata.petals import (
    default_prefix,
    is_misread,
    petals_unsupported_reason,
    signature,
    stock_unsupported_reason,
    translate,
)
from rollserve_engine.metadata.swarm import ServerInfo, cheapest_route, divide, gaps, weakest

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
FALCON = LLAMA | {"model_type": "falcon", "new_decoder_architecture": True}
QWEN, GEMMA4 = (LLAMA | {"model_type": kind} for kind in ("qwen3", "gemma4_text"))
BLOCKS = 8
SPANS = st.lists(st.lists(st.integers(0, BLOCKS), min_size=2, max_size=2, unique=True).map(sorted), max_size=6)


def servers(*spans):
    return [ServerInfo(f"peer{index}", *span) for index, span in enumerate(spans)]


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "opt"}, {}, "a swarm lacks the architecture 'opt': it has bloom, falcon, gemma2, "),
        (QWEN | {"rope_scaling": {"rope_type": "novel"}}, {}, "no 'novel' RoPE scaling"),
        (QWEN | {"hidden_act": "relu"}, {}, "the activation is 'relu'"),
        (QWEN | {"quantization_config": {"quant_method": "hqq"}}, {}, r"quantized \(hqq\)"),
        (QWEN | {"auto_map": {"AutoModelForCausalLM": "a.B"}}, {"trust_remote_code": True}, "a model's own code"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, {}, r"keys and values of earlier ones \(num_kv_shared_layers\)"),
        ({"model_type": "gemma4", "text_config": GEMMA4 | {"hidden_size_per_layer_input": 8}}, {}, "own embeddings"),
        (FALCON | {"quantization_config": {"quant_method": "awq"}}, {}, "quantized"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, {}, "does not generate text"),
        (FALCON | {"activation": "relu"}, {}, "activation is relu"),
        (FALCON | {"new_decoder_architecture": False}, {}, "only the layout of Falcon-40B"),
        (FALCON | {"rope_parameters": {"rope_theta": 5e5}}, {}, "rope_theta of 10000"),
        (FALCON | {"num_ln_in_parallel_attn": 1}, {}, "num_ln_in_parallel_attn"),
        (LLAMA, {"initial_peers": "127.0.0.1:31337"}, "option.initial_peers: '127.0.0.1:31337' is not an address"),
        (LLAMA, {"initial_peers": f"{LOOPBACK_PEER},public"}, "cannot be mixed"),
        (LLAMA, {"dht_prefix": "v1.5"}, "option.dht_prefix: 'v1.5' must hold no dot"),
        (LLAMA, {"rolling_batch": "deepspeed"}, "both Petals and DeepSpeed"),
    ],
)
def test_errors_come_before_any_environment(tmp_path, monkeypatch, config, settings, message):
    monkeypatch.setenv("DJL_VENV_DIR", str(tmp_path / "environments"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    lines = [
        f"{key}={value}" for key, value in ({"engine": "Petals", "initial_peers": LOOPBACK_PEER} | settings).items()
    ]
    (tmp_path / "serving.properties").write_text("\n".join(lines))
    planner = Planner(locate(str(tmp_path), tmp_path), tmp_path, load_server_config(None, [], {}), Machine(1, 0))
    with pytest.raises(LoadFailed, match=message):
        planner.prepare(lambda progress: None)
    assert not (tmp_path / "environments").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "no 'llama3' RoPE scaling"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "no partial_rotary_factor"),
        ({"head_dim": 32}, "head_dim is 32, and it can only do 16"),
        ({"mlp_bias": True}, "mlp_bias is True"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
    ],
)
def test_only_our_blocks_run_later_llamas(change, message):
    assert message in stock_unsupported_reason(LLAMA | change)
    assert petals_unsupported_reason(LLAMA | change) is None


def test_both_spellings_of_rope_mean_the_same():
    old = LLAMA | {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "bfloat16"}
    new = LLAMA | {"rope_parameters": {"rope_theta": 500000, "rope_type": "linear", "factor": 2}, "dtype": "bfloat16"}
    assert translate(new) == translate(old) == old
    assert signature(new) == signature(old) != signature(LLAMA)
    assert [is_misread(config) for config in (new, old, LLAMA)] == [True, False, False]


@pytest.mark.parametrize(
    ("name", "kind", "prefix"),
    [
        ("petals-team/StableBeluga2", "llama", "StableBeluga2-hf"),
        ("meta-llama/Llama-2-70b-chat-hf", "llama", "Llama-2-70b-chat-hf"),
        ("bigscience/bloom-1b1", "bloom", "bigscience/bloom-1b1-petals"),
        ("my falcon v1.5", "falcon", "my-falcon-v1-5"),
    ],
)
def test_the_default_prefix_is_petals_own(name, kind, prefix):
    assert default_prefix(name, {"model_type": kind}) == prefix


@given(SPANS)
def test_there_is_a_route_exactly_when_there_is_no_gap(spans):
    route = cheapest_route(servers(*spans), BLOCKS, lambda span: 1)
    missing = [block for gap in gaps(servers(*spans), BLOCKS) for block in gap]
    assert missing == [block for block in range(BLOCKS) if not any(start <= block < end for start, end in spans)]
    assert (route is None) == bool(missing)
    if route:
        assert [block for span in route for block in range(span.start, span.server.end)] == list(range(BLOCKS))
        assert all(span.server.start <= span.start for span in route)


def test_the_route_is_the_cheapest_in_all():
    costs = {"peer0": 1, "peer1": 9, "peer2": 3, "peer3": 2}
    route = cheapest_route(servers((0, 2), (2, 8), (0, 5), (4, 8)), BLOCKS, lambda span: costs[span.server.peer])
    assert [(span.server.peer, span.start) for span in route] == [("peer2", 0), ("peer3", 5)]


def test_sharing_out_the_blocks():
    assert divide(30, 4) == [range(7), range(7, 15), range(15, 22), range(22, 30)]
    assert weakest(servers((1, 4), (0, 1), (7, 8)), BLOCKS) == range(4, 7)
    assert weakest(servers((0, 8), (0, 3)), BLOCKS) == range(3, 8)
