"""What the first release offered the author of an `option.backend_class`. Nothing listed here may go or move."""

import hashlib
import inspect
from pathlib import Path

import pytest

from rollserve_engine.generation import backend, sampler, sequence, tokenizer
from rollserve_engine.protocol import messages
from tests.support import scripted

SCRIPTED_SHA256 = "359137d9e929084ab693b18a9af0080df86d954452345ebcc8f3752be946600b"

# Each record's fields, in the order in which its constructor takes them.
MESSAGES = {
    "TokenBias": "token_id bias",
    "Adapter": "id name folders digest",
    "Tool": "name schema",
    "ToolCalls": "tools parser parallel optional",
    "Constraint": "source schema regex choices calls",
    "Parameters": (
        "max_new_tokens seed temperature top_k top_p min_p typical_p repetition_penalty presence_penalty "
        "frequency_penalty logit_bias min_tokens ignore_eos stop stop_token_ids include_stop "
        "skip_special_tokens markers constraint thinks truncate adapter must_fit alternatives score_prompt"
    ),
    "Rendezvous": "host port",
    "Swarm": "initial_peers dht_prefix connect_timeout request_timeout route_timeout",
    "Handling": (
        "mode entry function falls_through directory properties has_checkpoint output_formatter async_style "
        "distributed load_timeout call_timeout"
    ),
    "Load": (
        "model_path max_batch_size threads heartbeat memory_share backend_class adapter_path swarm handling "
        "chat_template deepspeed rank ranks host rendezvous rank_timeout device split_over dtype int8 "
        "draft_path speculative_length lora most_adapters cuda_graphs runner trust_remote_code max_length "
        "prefill_tokens cache_tokens gpu_memory_utilization prefix_caching extra"
    ),
    "Chat": "document",
    "Part": "key data",
    "Call": "id properties parts strict",
    "Invoke": "calls",
    "Consumed": "id size",
    "Tokenize": "id prompts parameters",
    "Generate": "id prompt_ids parameters replay origin replay_logprobs",
    "Cancel": "id",
    "SetThreads": "threads",
    "AdapterTable": "registered pinned preloaded",
    "LoadProgress": "phase done total unit",
    "Ready": "description max_length cache_tokens",
    "LoadFailed": "message out_of_memory",
    "SwarmServer": "peer start end round_trip objection",
    "Coverage": "prefix blocks servers",
    "Status": "running cache_tokens_used prefix_hit_tokens draft_tokens accepted_draft_tokens trouble coverage",
    "Tokenized": "id prompt_ids prompt_texts thinking",
    "Advanced": "id",
    "Preempted": "id",
    "ScoredToken": "token_id text logprob special alternatives",
    "PromptScored": "id tokens",
    "Token": "id token_id text logprob special finish_reason scored",
    "Failed": "id message bad_request passing",
    "Formatted": "id text",
    "Reply": "id status headers body error bad_request",
    "Piece": "id data",
    "Ended": "id error status",
    "Delegated": "id body headers origin",
}
RECORDS = {
    "Capacity": (
        "blocks block_size max_length prefill_tokens vocabulary_size shares_prefixes gentle_chunk idle_blocks "
        "encodes_prompt decoder_start_id draft_length"
    ),
    "Result": "id logits best error earlier_best",
    "Sequence": "id tokens needs_all_logits adapter arrival computed in_flight blocks block_hashes",
    "Chunk": "id tokens start blocks logit_count adapter",
}
# Each method's parameters.
METHODS = {
    backend.Backend: {
        "load": "request report",
        "announce": "sequence_id prompt_length max_length",
        "submit": "chunks",
        "collect": "",
        "take_notices": "",
        "take_coverage": "",
        "release": "sequence_id",
        "set_threads": "threads",
        "keep_alive": "",
        "follow": "",
    },
    backend.Adapters: {"read": "adapter"},
    backend.Drafter: {"propose": "sequence sampler count", "release": "sequence_id", "set_threads": "threads"},
    backend.Result: {"by_row": ""},
    sampler.Sampler: {
        "__init__": "parameters prompt_ids ending_ids kernel",
        "choose": "logits",
        "accept": "token_id",
        "fork": "",
        "follow": "guide eos_ids",
    },
    sequence.Sequence: {"extend_hashes": "block_size"},
    tokenizer.Tokenizer: {
        "__init__": "tokenizer",
        "use_chat_template": "template",
        "spell_chat": "messages options",
        "encode": "text add_special_tokens",
        "decode": "ids",
    },
}
ATTRIBUTES = [
    (messages, "Message MESSAGE_TYPES FinishReason Prompt STREAM_WINDOW"),
    (backend, "LoadError Report"),
    (backend.Backend, "trouble draw_tokens drafters adapters why_no_adapters samples_on_device"),
    (backend.Drafter, "cost first_estimate"),
    (sampler.Sampler, "takes_the_best"),
    (sequence.Sequence, "pending"),
    (tokenizer.Tokenizer(scripted.ByteTokenizer()), "original special_ids added_ids longest_token has_chat_template"),
]


def test_the_released_example_is_unchanged_and_serves(start):
    assert hashlib.sha256(Path(scripted.__file__).read_bytes()).hexdigest() == SCRIPTED_SHA256
    server = start(model={}).ready()
    assert server.generate("a>", 12) == scripted.expected_text("a>", 12)
    sampled = server.generate("a>", 12, do_sample=True, temperature=2.0, seed=5)
    assert sampled == scripted.expected_text("a>", 12, temperature=2.0, seed=5)


@pytest.mark.parametrize("name", MESSAGES | RECORDS)
def test_a_record_keeps_its_fields_and_their_order(name):
    kind = getattr(messages, name) if name in MESSAGES else (vars(backend) | vars(sequence))[name]
    values = {field: object() for field in (MESSAGES | RECORDS)[name].split()}
    record = kind(*values.values())
    assert {field: getattr(record, field) for field in values} == values


@pytest.mark.parametrize("kind", METHODS)
def test_methods_keep_their_parameters(kind):
    for name, released in METHODS[kind].items():
        parameters = [one for one in inspect.signature(getattr(kind, name)).parameters if one != "self"]
        assert parameters[: len(released.split())] == released.split(), name


def test_the_other_names_are_there():
    assert not [(owner, name) for owner, names in ATTRIBUTES for name in names.split() if not hasattr(owner, name)]
    assert backend.Backend.__abstractmethods__ == {"load", "submit", "collect"}


def test_a_tokenizer_that_overrides_the_released_method_is_heard():
    class Own(tokenizer.Tokenizer):
        def spell_chat(self, messages, **options):
            return "own"

    assert Own(scripted.ByteTokenizer()).apply_chat_template([]) == "own"
