"""Each family and format on a real swarm of two servers, against today's transformers; and Petals' own client."""

import re
from itertools import count

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from rollserve_engine.backends.petals.export import export
from rollserve_engine.backends.petals.model.forward import record_reference
from rollserve_engine.generation.engine import Engine
from rollserve_engine.metadata.families import READERS, TEXT_MODELS
from rollserve_engine.metadata.petals import block_count, indivisible_reason
from rollserve_engine.metadata.swarm import divide
from tests.support import gguf_files
from tests.support.checkpoints import (
    FUSED,
    GROUPED,
    SHAPE,
    assert_greedy,
    rope,
    save_tiny,
    transformers_model,
)
from tests.support.in_process import load, run_staggered, tokens_of
from tests.support.quantized_checkpoints import copy_quantized
from tests.support.server import TIMEOUT
from tests.support.swarm import prepared_site
from tests.support.vision import save_vision_language

pytestmark = pytest.mark.slow

PROMPTS, LENGTH = [[3 + number * number % 13 for number in range(25)], list(range(5, 12))], 24
DIVISIBLE = [name for name, (_, options) in FUSED.items() if not indivisible_reason(options)]
WITH_VISION = ["gemma3", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm"]
FORMATS = ["awq", "bitsandbytes_nf4", "compressed_fp8", "gptq_conv1d", "gptq_desc_act", "gptq_experts"]
BLOCK_0 = re.compile(r"(layers|h)\.0\.")
PREFIXES = (f"model-{number}" for number in count())


class Swarm:
    def __init__(self, site, folder):
        self.site, self._drivers = site, [site.driver(role) for role in ("server", "server", "client")]
        model = save_tiny(folder / "first", "qwen2", GROUPED)
        up = site.swarm("up", model, "--servers", 1, "--port", 0, "--quantize", "int4").ready()
        self.peers = re.findall(r"initial_peers=(.*)", up.output)

    def serve(self, path, folder, quantize=None, servers=2):
        """Returns what a client must know."""
        folder.mkdir()
        blocks = block_count(record_reference(path).config)
        record_reference(path, range(blocks), int4_threads=int(quantize == "int4")).save(folder)
        known = {"path": str(path), "prefix": next(PREFIXES), "peers": self.peers}
        drivers = self._drivers[:servers]
        for driver, span in zip(drivers, divide(blocks, 2), strict=False):
            driver.send(**known, start=span.start, end=span.stop, reference=str(folder), int8=quantize == "int8")
        for driver in drivers:
            driver.receive()
        return known

    def generate(self, path, folder, quantize=None):
        return self.ask(self.serve(path, folder / "reference", quantize), folder)

    def ask(self, known, folder):
        client = self._drivers[-1]
        (exported := folder / "exported").mkdir()
        export(known["path"], exported, trust_remote_code=False)
        client.send(**known, exported=str(exported), prompts=PROMPTS, length=LENGTH)
        return client.receive()


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with prepared_site(tmp_path_factory) as site:
        yield Swarm(site, tmp_path_factory.mktemp("swarm"))


def assert_is_transformers(model, reply):
    for prompt, tokens in zip(PROMPTS, reply["tokens"], strict=True):
        assert_greedy(model, prompt, tokens, LENGTH, eos_token_id=None, pad_token_id=0)


def in_one_process(path, **options):
    """That is tested against each format's own tool."""
    events = run_staggered(Engine(load(path, **options), 4), PROMPTS, LENGTH, ignore_eos=True)
    return [tokens_of(events, job) for job in range(len(PROMPTS))]


def test_status_shows_a_servers_precision_and_that_it_rewinds(swarm):
    status = swarm.site.swarm("status", "--peers", *swarm.peers)
    status.process.wait(TIMEOUT)
    assert re.search(r"first: 2 blocks, no gaps\n.*\n +0:2 +online .* 16384 tokens +int4 +yes ", status.output)


def test_every_family_is_among_them():
    texts = {f"{kind}_text" for kind in WITH_VISION if kind in TEXT_MODELS}
    assert {FUSED[name][0] for name in DIVISIBLE} | texts >= READERS.keys()


@pytest.mark.parametrize("name", DIVISIBLE)
def test_a_family_gives_the_tokens_of_transformers(swarm, tmp_path, name):
    path = save_tiny(tmp_path / "model", *FUSED[name])
    reply = swarm.generate(path, tmp_path)
    assert_is_transformers(transformers_model(path), reply)
    assert bool(reply["drafted"]) != ("linear_attention" in FUSED[name][1].get("layer_types", ()))


@pytest.mark.parametrize("kind", WITH_VISION)
def test_a_vision_language_model_runs_as_its_text_model(swarm, tmp_path, kind):
    model = save_vision_language(tmp_path / "model", kind)
    assert_is_transformers(model, swarm.generate(tmp_path / "model", tmp_path))


def test_longrope_changes_its_factors_within_a_request(swarm, tmp_path):
    original = {"original_max_position_embeddings": 28}
    factors = rope("longrope", short_factor=[1.0] * 6, long_factor=[4.0] * 6, **original)
    path = save_tiny(tmp_path / "model", "phi3", SHAPE | original | factors)
    model, reply = transformers_model(path), swarm.generate(path, tmp_path)
    for prompt, tokens in zip(PROMPTS, reply["tokens"], strict=True):
        assert_greedy(model, prompt, tokens, LENGTH, eos_token_id=None, use_cache=False)


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_gives_the_tokens_of_one_process(swarm, tmp_path, name):
    def second_block(tensors):
        tensors |= {BLOCK_0.sub(r"\1.1.", key): tensor for key, tensor in tensors.items()}

    path = copy_quantized(name, tmp_path / "model", second_block)
    config = (path / "config.json").read_text()
    (path / "config.json").write_text(re.sub(r'("n_layer"|"num_hidden_layers"): 1', r"\1: 2", config))
    assert swarm.generate(path, tmp_path)["tokens"] == in_one_process(path)


@pytest.mark.parametrize(("name", "kind"), [("llama3_rope", Type.Q4_0), ("qwen3_moe", Type.Q8_0), ("gemma3", Type.F16)])
def test_a_gguf_file_gives_the_tokens_of_one_process(swarm, tmp_path, name, kind):
    path = gguf_files.write(tmp_path / "m.gguf", *gguf_files.convert(gguf_files.tiny_model(name)), kind)
    assert swarm.generate(path, tmp_path)["tokens"] == in_one_process(path)


@pytest.mark.parametrize(("quantize", "allowed"), [(None, 0.01), ("int8", 0.1), ("int4", 1.0)])
def test_in_16_8_and_4_bits_each_token_is_nearly_the_best(swarm, tmp_path, quantize, allowed):
    path = tmp_path / "model"
    gguf_files.tiny_model("qwen3", 64).bfloat16().save_pretrained(path)
    gguf_files.byte_level_tokenizer().save_pretrained(path)
    model, reply = transformers_model(path), swarm.generate(path, tmp_path, quantize)
    for prompt, tokens in zip(PROMPTS, reply["tokens"], strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -LENGTH:].detach()
        shortfalls = logits.amax(1) - logits[range(LENGTH), tokens]
        assert shortfalls.max() < allowed * logits.std()  # A random token falls short by 3.


def test_our_client_and_petals_own_take_a_route_through_our_server_and_a_stock_one(swarm, tmp_path):
    client, path = swarm.site.driver("stock_client"), save_tiny(tmp_path / "model", "llama", GROUPED)
    known = swarm.serve(path, tmp_path / "reference", servers=1)
    join = "join", path, "--peers", *swarm.peers, "--dht-prefix", known["prefix"], "--blocks", "1:2", "--stock"
    swarm.site.swarm(*join).ready()
    # Our client is first, since it waits for the stock server's record. It sends no drafts on this route.
    model, reply = transformers_model(path), swarm.ask(known, tmp_path)
    assert_is_transformers(model, reply)
    assert reply["drafted"] == 0

    prompts = [list(range(5, 25)), list(range(40, 60))]
    client.send(**known, prompts=prompts, length=8)
    reply, ids = client.receive(), torch.tensor(prompts)
    for prompt, tokens in zip(prompts, reply["greedy"], strict=True):
        assert_greedy(model, prompt, tokens, 8, min_new_tokens=8)
    assert reply["beams"] == model.generate(ids[:1], num_beams=3, max_new_tokens=8, min_new_tokens=8)[0, 20:].tolist()
    for logits in reply["logits"]:
        torch.testing.assert_close(torch.tensor(logits), model(ids).logits[:, -1], atol=1e-3, rtol=0)
    assert "no backward pass; start one with `rollserve swarm join --stock`" in reply["refusal"]
