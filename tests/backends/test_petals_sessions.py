"""The Petals back end under the real engine, on a swarm in this process whose servers fail on cue.

Each server adds up all that its session has seen, so a token that is lost or fed twice changes the text.
"""

import asyncio
import time

import pytest
import torch
import transformers

from rollserve_engine.backends.petals import session
from rollserve_engine.backends.petals import swarm as swarm_module
from rollserve_engine.backends.petals.backend import PetalsBackend
from rollserve_engine.backends.petals.export import export
from rollserve_engine.backends.petals.swarm import CacheFull, ServerFailed, TooLong, Unreachable
from rollserve_engine.backends.petals.tokenizer import open_tokenizer
from rollserve_engine.generation.backend import Drafter, LoadError
from rollserve_engine.generation.engine import Engine
from rollserve_engine.metadata.swarm import ServerInfo
from rollserve_engine.protocol.config import EngineConfig, SwarmConfig
from rollserve_engine.protocol.generate import Advanced, Failed, Generate, GeneratedToken, Preempted
from rollserve_engine.protocol.sampling_params import SamplingParams
from tests.support.checkpoints import CORPUS, GROUPED, VOCABULARY, rope, save_tiny, sentencepiece_tokenizer
from tests.support.server import TIMEOUT, wait_until

PROMPT, LENGTH = list(range(5, 16)), 12
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% generation %}[{{ m.content | trim }}]{% endgeneration %}"
    "{% if loop.index > 5 %}{% break %}{% endif %}{% endfor %}{{ extra | tojson }}{{ add_generation_prompt }}"
)


class FakeServer:
    def __init__(self, start, end, room=1000, limit=1000, name=None, rewinds=False):
        self.info = ServerInfo(f"peer-{id(self)}", start, end, name=name, rewinds=rewinds)
        self.room, self.limit = room, limit
        self.dead = self.frozen = self.broken = False
        self.hops, self.reservations, self.steps = set(), [], []


class FakeHop:
    def __init__(self, server, span, length):
        self.server, self.length, self.blocks = server, length, range(span.start, span.server.end)
        self.seen, self.inputs = 0, {}

    async def step(self, states, start=0, long_rope=False):
        server = self.server
        if server.frozen:
            await asyncio.Future()
        if server.dead or (server.broken and states.numel()):
            raise ServerFailed(server.info, "failed: on cue")
        if self not in server.hops:
            if self.length > server.limit:
                raise TooLong(server.info, server.limit)
            if self.length + sum(hop.length for hop in server.hops) > server.room:
                raise CacheFull(server.info)
            server.hops.add(self)
            server.reservations.append(self.length)
        assert start == self.seen or (start < self.seen and server.info.rewinds)
        server.steps.append((start - self.seen, states.shape[1]))
        self.seen = start + states.shape[1]
        assert self.seen <= self.length
        for block in self.blocks if states.numel() else ():
            whole = (states * 100).long()  # Whole numbers add up alike in any chunks.
            self.inputs[block] = torch.cat([self.inputs.get(block, whole)[:, :start], whole], 1)
            states = (self.inputs[block].cumsum(1)[:, start:] % 101 - 50) / 50
        return states

    async def close(self):
        self.server.hops.discard(self)


class FakeNetwork:
    def __init__(self, servers):
        self.servers, self.lookups = servers, 0

    async def join(self):
        if not self.servers:
            raise Unreachable("no peer of the swarm answers")

    async def models(self):
        return {"m": 4}

    async def find_servers(self, prefix, blocks, known=()):
        self.lookups += 1
        return [server.info for server in self.servers if prefix == "m" and not server.dead]

    def hop(self, prefix, span, length):
        return FakeHop(next(server for server in self.servers if server.info == span.server), span, length)


class Client:
    def __init__(self, checkpoint, servers, route_timeout=TIMEOUT, prefix="m"):
        self.network = FakeNetwork(servers)
        swarm = SwarmConfig([], prefix, 1, 1, route_timeout)
        load = EngineConfig(str(checkpoint), 8, torch.get_num_threads(), swarm=swarm, prefill_tokens=4)
        self.backend = PetalsBackend(load, lambda progress: None, self.network, checkpoint / "exported")
        self.engine, self.events = Engine(self.backend, 8), []

    def add(self, job, length=LENGTH):
        self.engine.add(Generate(job, PROMPT, SamplingParams(length, ignore_eos=True)))

    def run(self, until=None):
        deadline = time.monotonic() + TIMEOUT
        while not (until() if until else not self.engine.jobs):
            assert time.monotonic() < deadline
            self.engine.run(self.engine.schedule())
            self.events += self.engine.take_events()

    def of(self, job, kind):
        return [event for event in self.events if event.id == job and isinstance(event, kind)]

    def tokens(self, job):
        return [token.token_id for token in self.of(job, GeneratedToken)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tokenizer = sentencepiece_tokenizer(folder)
    tokenizer.chat_template = TEMPLATE
    save_tiny(folder, "llama", GROUPED | {"num_hidden_layers": 4}, tokenizer=tokenizer)
    (folder / "exported").mkdir()
    export(str(folder), folder / "exported", trust_remote_code=False)
    return folder


@pytest.fixture
def connect(checkpoint, monkeypatch):
    monkeypatch.setattr(swarm_module, "RETRY_INTERVAL", 0.01)
    clients = []

    def connect(*servers, folder=checkpoint, **options):
        clients.append(Client(folder, list(servers), **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.backend._watching.cancel()
        wait_until(lambda: not any(server.hops for server in client.network.servers), "the sessions to close")  # noqa: B023


@pytest.fixture
def expected(connect):
    client = connect(FakeServer(0, 4))
    client.add(0)
    client.run()
    assert len(set(client.tokens(0))) > LENGTH / 2
    assert client.network.lookups == 1
    return client.tokens(0)


def test_each_refresh_is_reported_once_with_the_servers_that_are_not_used(connect):
    joining = FakeServer(1, 3)
    joining.info = ServerInfo("newcomer", 1, 3, "joining")
    engine = connect(FakeServer(0, 4), joining).engine
    coverage = engine.take_status().coverage
    assert (coverage.prefix, coverage.blocks) == ("m", 4)
    assert [(one.start, one.end, one.objection) for one in coverage.servers] == [(0, 4, None), (1, 3, "it is joining")]
    assert engine.take_status().coverage is None


def test_a_stream_fails_over_to_servers_with_other_spans(connect, expected):
    whole = FakeServer(0, 4)
    client = connect(whole, FakeServer(0, 3), FakeServer(1, 4))
    client.add(1)
    client.run(lambda: len(client.tokens(1)) == 5)
    assert whole.hops
    whole.dead = True
    client.run()
    assert client.tokens(1) == expected
    assert client.backend.trouble is None


class Guesser(Drafter):
    """Its drafts begin with two right tokens, and go on with a wrong one."""

    first_estimate = 0.9

    def __init__(self, text):
        self.text = text

    def propose(self, sequence, sampler, count):
        ahead = self.text[len(sequence.tokens) :]
        return [*ahead[:2], *(token ^ 1 for token in ahead[2:3])][:count]

    def release(self, sequence_id):
        pass


def with_drafts(client, expected):
    client.backend.drafters = [Guesser(PROMPT + expected)]
    client.engine = Engine(client.backend, 8)
    client.add(1)
    return client


@pytest.mark.parametrize("all_rewind", [True, False])
def test_drafts_are_sent_only_on_a_route_that_rewinds(connect, expected, all_rewind):
    first = FakeServer(0, 2, rewinds=True)
    client = with_drafts(connect(first, FakeServer(2, 4, rewinds=all_rewind)), expected)
    client.run()
    assert client.tokens(1) == expected
    assert ((-1, 4) in first.steps) == all_rewind
    assert (client.engine.take_status().accepted_draft_tokens > 0) == all_rewind


@pytest.mark.parametrize("spare_rewinds", [True, False])
def test_a_draft_fails_over(connect, expected, spare_rewinds):
    whole = FakeServer(0, 4, rewinds=True)
    client = with_drafts(
        connect(whole, FakeServer(0, 2, rewinds=True), FakeServer(2, 4, rewinds=spare_rewinds)), expected
    )
    client.run(lambda: len(client.tokens(1)) > 1)
    assert whole.steps[-1] == (0, 4)
    whole.dead = True
    client.run()
    assert client.tokens(1) == expected


def test_a_frozen_route_holds_up_no_other_and_a_cancellation_ends_it(connect, expected):
    servers = FakeServer(0, 4), FakeServer(0, 4)
    client = connect(*servers)
    client.add(1)
    client.run(lambda: client.tokens(1))
    next(server for server in servers if server.hops).frozen = True
    client.add(2)
    client.run(lambda: 2 not in client.engine.jobs)
    assert client.tokens(2) == expected
    assert 1 in client.engine.jobs
    client.engine.cancel(1)
    client.run()


def test_missing_blocks_are_named_and_service_returns(connect, expected):
    last = FakeServer(3, 4)
    client = connect(FakeServer(0, 3), last, route_timeout=0.3)
    client.add(1)
    client.run(lambda: client.tokens(1))
    last.dead = True
    client.run()
    missing = f"no server of the swarm holds blocks 3:4 of the 4 of m; server {last.info} failed: on cue"
    assert client.of(1, Failed)[0].message == f"gave up after 0.3 s (option.route_timeout): {missing}"
    assert client.engine.take_status().trouble == missing
    client.network.servers.append(FakeServer(2, 4))
    client.run(lambda: client.backend.trouble is None)
    client.add(2)
    client.run()
    assert client.tokens(2) == expected


def test_waiting_for_a_route_counts_as_progress_and_can_be_cancelled(connect, expected):
    server = FakeServer(0, 4)
    client = connect(server, route_timeout=10 * TIMEOUT)
    server.dead = True
    client.add(1)
    client.add(2)
    client.run(lambda: len(client.of(1, Advanced)) > 3)
    client.engine.cancel(1)
    client.run(lambda: 1 not in client.engine.jobs)
    server.dead = False
    client.run()
    assert (client.tokens(1), client.of(1, Failed), client.tokens(2)) == ([], [], expected)


def test_a_server_that_answers_pings_and_fails_every_step_is_given_up(connect):
    server = FakeServer(0, 4)
    client = connect(server)
    server.broken = True
    client.add(1)
    client.run()
    assert client.of(1, Failed)[0].message == f"gave up after 3 tries: server {server.info} failed: on cue"


def test_a_full_cache_is_a_queue(connect, expected):
    client = connect(FakeServer(0, 2), FakeServer(2, 4, room=len(PROMPT) + LENGTH))
    for job in range(1, 5):
        client.add(job)
    client.run()
    assert [client.tokens(job) for job in range(1, 5)] == [expected] * 4
    order = [event.id for event in client.events if isinstance(event, GeneratedToken)]
    assert order == sorted(order)
    # The front end's timers: the wait is begun, and is ended before the first token.
    kinds = [type(event) for event in client.events if event.id == 4]
    assert kinds.count(Preempted) == 1
    assert kinds[kinds.index(Preempted) + 1] is Advanced


def test_a_long_output_reserves_its_cache_by_stages(connect, expected, monkeypatch):
    monkeypatch.setattr(session, "FIRST_OUTPUT_TOKENS", 3)
    server = FakeServer(0, 4)
    client = connect(server)
    client.add(1)
    client.run()
    assert client.tokens(1) == expected
    assert server.reservations == [14, 19, 23]


def test_the_servers_limits_are_learnt(connect):
    first = FakeServer(0, 4, limit=20)
    client = connect(first)
    assert client.backend.capacity.max_length == 20
    first.dead = True
    client.network.servers.append(FakeServer(0, 4, limit=15))
    client.add(1)
    client.run()
    assert len(client.tokens(1)) == 5
    assert client.of(1, Failed)[0].message == "16 tokens are too many for the swarm, whose servers allow a request 15"


def test_a_load_says_what_is_wrong_with_the_swarm(connect, checkpoint, tmp_path):
    def trouble(*servers, **options):
        return connect(*servers, route_timeout=0.01, **options).backend.trouble

    with pytest.raises(LoadError, match=r"option.initial_peers: no peer .*option.route_timeout"):
        trouble()
    assert trouble(FakeServer(0, 4), prefix="typo").endswith("of typo; the swarm has m (option.dht_prefix)")
    assert trouble(FakeServer(0, 4, name="rollserve 0000")).endswith("is not used, since it runs another model")
    save_tiny(tmp_path, "llama", GROUPED | {"num_hidden_layers": 4} | rope("default", rope_theta=5e5))
    (tmp_path / "exported").mkdir()
    export(str(tmp_path), tmp_path / "exported", trust_remote_code=False)
    assert "stock Petals ignores this checkpoint's rope_parameters" in trouble(FakeServer(0, 4), folder=tmp_path)


@pytest.mark.parametrize("for_users_code", [False, True])
def test_the_exported_tokenizer_is_the_checkpoints(checkpoint, for_users_code):
    ours, _ = open_tokenizer(checkpoint / "exported", VOCABULARY, for_users_code)
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint)
    assert [ours.encode(text) for text in CORPUS] == [theirs.encode(text) for text in CORPUS]
    messages = [{"role": "user", "content": "<é> "}]
    for options in ({"add_generation_prompt": True}, {"continue_final_message": True}):
        options["extra"] = {"b": "<é>", "a": 1} if "add_generation_prompt" in options else 1
        assert ours.apply_chat_template(messages, **options) == theirs.apply_chat_template(
            messages, tokenize=False, **options
        )
