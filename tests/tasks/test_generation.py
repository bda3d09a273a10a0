"""Generation in plain mode against `generate()`, and streaming."""

import json
import re
import shutil
import threading

import pytest
import torch
import transformers

from djl_python.streaming_utils import StreamingUtils
from rollserve_engine.generation.backend import LoadError
from rollserve_engine.schemas.request import InvalidRequest
from rollserve_engine.tasks import TaskRequest
from tests.support.checkpoints import (
    CORPUS,
    GPT,
    GROUPED,
    byte_level_tokenizer,
    rope,
    save_tiny,
    sentencepiece_tokenizer,
)
from tests.support.task_checkpoints import LONG, TEXTS, Forwards, ask, assert_fails_alone, body, load, run, save_head

# With its embeddings for a head, a random model only repeats itself.
UNTIED = {"tie_word_embeddings": False}
MARKERS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "forced_eos", "decoder_start")}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
BART = {"d_model": 32, "max_position_embeddings": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
PRESETS = {
    "summarization": {"prefix": "the sea: ", "num_beams": 3, "min_length": 5, "max_length": 9, "length_penalty": 2.0},
    "translation_en_to_de": {"prefix": "one, two: ", "max_length": 7},
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    def new():
        return tmp_path_factory.mktemp("m")

    bytewise = byte_level_tokenizer()
    return {
        "gpt2": save_tiny(new(), "gpt2", GPT | UNTIED),
        "llama": save_tiny(new(), "llama", GROUPED, tokenizer=sentencepiece_tokenizer(new())),
        # Its decoder counts positions from the padding's start.
        "bart_decoder": save_head(
            new(), "ForCausalLM", "bart", BART | UNTIED, tokenizer=bytewise, forced_eos_token_id=None
        ),
        "t5": save_head(new(), "ForSeq2SeqLM", "t5", T5, tokenizer=bytewise, task_specific_params=PRESETS),
        "bart": save_head(new(), "ForSeq2SeqLM", "bart", BART | UNTIED | MARKERS, tokenizer=bytewise),
    }


@pytest.fixture(scope="module")
def tasks(paths):
    return {name: load(path) for name, path in paths.items()}


def generated(task, prompt, **options):
    """What `generate()` adds to a prompt that is alone."""
    ids = task.tokenizer(prompt, return_tensors="pt")["input_ids"]
    has_prompt = not task.model.config.is_encoder_decoder
    rows = task.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    ends = options.get("eos_token_id", [])  # We leave such a marker out, even if it is an ordinary token.
    rows = [[id for n, id in enumerate(row) if n < len(ids[0]) * has_prompt or id not in ends] for row in rows.tolist()]
    texts = task.tokenizer.batch_decode(rows, skip_special_tokens=True)
    start = len(task.tokenizer.decode(ids[0], skip_special_tokens=True)) * has_prompt
    return [text[start:] for text in texts]


def texts(result):
    return [entry["generated_text"] for entry in result]


def new_text(task, prompt, **parameters):
    return texts(ask(task, prompt, return_full_text=False, **parameters))[0]


def stream(task, inputs, **parameters):
    return task.stream(TaskRequest(body(inputs, **parameters) | {"stream": True}))


def joined(steps):
    return ["".join(pieces) for pieces in zip(*steps, strict=True)]


CASES = [
    {"max_new_tokens": 12},
    {"max_new_tokens": 3},
    {"max_new_tokens": 12, "repetition_penalty": 1.7},
    {"max_length": 34},
    {"max_new_tokens": 12, "no_repeat_ngram_size": 1, "bad_words_ids": [[300], [301, 302]]},
    {"max_new_tokens": 9, "eos_token_id": [0, *range(200, 330)], "min_new_tokens": 4},
    {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.3},
]


@pytest.mark.parametrize("name", ["gpt2", "bart_decoder", "t5", "bart"])
def test_each_request_of_a_batch_gets_what_generate_gives_it_alone(name, tasks):
    task, prompts = tasks[name], [TEXTS[0], TEXTS[1], TEXTS[0]]
    results = run(task, *(body(prompts, **case) for case in CASES))

    for case, result in zip(CASES, results, strict=True):
        alone = {prompt: generated(task, prompt, **case) for prompt in set(prompts)}
        echo = not task.model.config.is_encoder_decoder
        assert texts(result) == [prompt * echo + text for prompt in prompts for text in alone[prompt]], case


def test_requests_that_sample_differently_share_forwards_and_keep_their_texts(tasks):
    task = tasks["gpt2"]
    documents = [
        body(TEXTS[0], max_new_tokens=8, seed=1, do_sample=True),
        body(TEXTS[0], max_new_tokens=8, seed=2, do_sample=True),
        body(TEXTS[1], max_new_tokens=5, seed=1, temperature=1.5, top_p=0.9, num_return_sequences=2),
        body(TEXTS[2], max_new_tokens=8, ignore_eos=True),
    ]
    with Forwards(task.model) as forwards:
        together = run(task, *documents)

    assert forwards == [5] * 8
    assert together == [run(task, document)[0] for document in documents]
    assert len({text for result in together for text in texts(result)}) == 5


def test_sampled_beams_follow_the_seed(tasks):
    documents = [body(TEXTS[:2], max_new_tokens=6, num_beams=2, do_sample=True, seed=seed) for seed in (1, 2, 1)]
    first, second, again = map(texts, run(tasks["t5"], *documents))
    assert first == again != second
    assert new_text(
        tasks["t5"], TEXTS[0], max_new_tokens=2, num_beams=2, do_sample=True, temperature=1e-40, typical_p=0
    )


def test_a_long_neighbour_does_not_switch_a_prompts_rope_frequencies(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [9.0] * 6, "original_max_position_embeddings": 20}
    task = load(save_tiny(tmp_path, "llama", GROUPED | rope("longrope", factor=4.0, **factors)))
    assert ask(task, [TEXTS[0], LONG[:300]], max_new_tokens=8)[:1] == ask(task, TEXTS[0], max_new_tokens=8)


def test_a_long_prompt_and_a_long_text_do_not_overflow_the_context_together(tasks):
    task = tasks["gpt2"]
    long = task.tokenizer.decode(task.tokenizer.encode(LONG * 3)[:249])
    first, second = run(task, body(long, max_new_tokens=30), body(TEXTS[0], max_new_tokens=30))
    assert texts(first) == [long + generated(task, long, max_new_tokens=7)[0]]
    assert texts(second) == [TEXTS[0] + generated(task, TEXTS[0], max_new_tokens=30)[0]]
    assert new_text(task, LONG * 3, truncation=True, max_new_tokens=7) == new_text(task, long, max_new_tokens=7)


def test_the_models_generation_config_gives_the_defaults(paths, tasks, tmp_path):
    shutil.copytree(paths["gpt2"], tmp_path, dirs_exist_ok=True)
    config = {"max_new_tokens": 4, "do_sample": True, "temperature": 3.0, "repetition_penalty": 2.0}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    task, plain = load(tmp_path), tasks["gpt2"]

    assert new_text(task, TEXTS[0], seed=3) == new_text(plain, TEXTS[0], seed=3, **config)
    assert [new_text(task, TEXTS[0], do_sample=False)] == generated(task, TEXTS[0], do_sample=False)
    assert len(list(stream(task, TEXTS[0], ignore_eos=True))) == 50


@pytest.mark.parametrize(
    ("name", "key"), [("summarization", "summary_text"), ("translation_en_to_de", "translation_text")]
)
def test_a_task_takes_its_prefix_and_parameters_from_the_config(name, key, paths):
    task, options = load(paths["t5"], task=name), dict(PRESETS[name])
    prefix = options.pop("prefix")
    assert ask(task, TEXTS) == [{key: generated(task, prefix + text, **options)[0]} for text in TEXTS]


def test_a_model_of_many_languages_is_told_both(tmp_path):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *sorted(set("".join(TEXTS)) - {" "})]
    codes = ["eng_Latn", "fra_Latn", "deu_Latn"]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=codes)
    path = save_head(tmp_path, "ForSeq2SeqLM", "m2m_100", BART, tokenizer=tokenizer)
    task = load(path, task="translation_eng_Latn_to_fra_Latn")
    seen = []
    task.model.get_encoder().register_forward_pre_hook(
        lambda _, __, named: seen.append(named["input_ids"][0].tolist()), with_kwargs=True
    )

    def translate(**languages):
        return ask(task, TEXTS[0], max_new_tokens=5, skip_special_tokens=False, **languages)[0]["translation_text"]

    assert translate(src_lang="deu_Latn", tgt_lang="eng_Latn").startswith("eng_Latn")
    assert translate().startswith("fra_Latn")
    assert [tokenizer.convert_ids_to_tokens(ids[0]) for ids in seen] == ["deu_Latn", "eng_Latn"]
    with pytest.raises(InvalidRequest, match='such as eng_Latn, not "fr"'):
        translate(tgt_lang="fr")
    with pytest.raises(InvalidRequest, match="name one as `tgt_lang`"):
        ask(load(path, task="translation"), TEXTS[0])
    with pytest.raises(LoadError, match="the language 'en'"):
        load(path, task="translation_en_to_fr")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (body(LONG * 3), r"has \d+ tokens, but the model's context holds 256, output included"),
        (body(""), "non-empty string"),
        (body(["a", None]), r"`inputs\[1\]` must be a string"),
        (body(["a"] * 257), "limit is 256"),
        (body(["a"] * 20, num_beams=16), "320 texts"),
        (body("a", max_new_token=3), '"max_new_token" is not a parameter of text-generation'),
        (body("a", custom_generate="someone/code"), '"custom_generate" is not a parameter'),
        (body("a", temperature=-1), "`temperature` must be a number"),
        (body(TEXTS[1], max_length=3), "`max_length`, which counts them, is 3"),
        (body("a", num_return_sequences=2), "need `do_sample`"),
        (body("a", bad_words_ids=[[400]]), "from 0 to 399"),
        (body("a", bad_words_ids=[1]), "list of lists"),
        (body("a", eos_token_id="</s>"), "list of token ids"),
        (body("a", logit_bias={"999": 1}), "from 0 to 399"),
    ],
)
def test_a_bad_request_fails_alone_or_before_its_stream(bad, message, tasks):
    good = body(TEXTS[0], max_new_tokens=2, sagemaker_base_url="left here by LiteLLM")
    assert_fails_alone(tasks["gpt2"], good, bad, message)
    with pytest.raises(InvalidRequest, match=message):
        tasks["gpt2"].stream(TaskRequest(bad | {"stream": True}))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bart_decoder", "t5"])
@pytest.mark.parametrize("parameters", [{}, {"seed": 5, "temperature": 2}, {"num_beams": 2}])
def test_a_streams_pieces_join_to_the_unstreamed_text(name, parameters, tasks):
    task, prompts, parameters = tasks[name], [TEXTS[0], CORPUS[3]], parameters | {"max_new_tokens": 16}
    steps = list(stream(task, prompts, **parameters))
    assert joined(steps) == texts(ask(task, prompts, return_full_text=False, **parameters))
    assert len(steps) > 2 or "num_beams" in parameters


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_spaces_and_characters_that_span_tokens_are_streamed_whole(name, tasks):
    task, wanted = tasks[name], " the dog 龘🙂 sleeps"
    prompt_ids = task.tokenizer.encode("The")
    script = task.tokenizer.encode(f"The{wanted}")[len(prompt_ids) :]
    remaining = iter(script)

    def dictate(_, __, logits):
        logits[:, -1, next(remaining)] = 1e4

    with task.model.get_output_embeddings().register_forward_hook(dictate):
        steps = list(stream(task, "The", max_new_tokens=len(script)))

    assert joined(steps) == [wanted]
    assert ["龘"] in steps


def test_who_decides_on_streaming(paths, tasks):
    document = body(TEXTS[0], max_new_tokens=3)
    text, streaming = new_text(tasks["gpt2"], TEXTS[0], max_new_tokens=3), load(paths["gpt2"], enable_streaming="True")

    assert tasks["gpt2"].stream(TaskRequest(document)) is None
    assert streaming.stream(TaskRequest(document | {"stream": False})) is None
    assert streaming.stream(TaskRequest(body("a", stream=False))) is None
    assert joined(streaming.stream(TaskRequest(document))) == [text]
    first, *rest = load(paths["gpt2"], enable_streaming="huggingface").stream(TaskRequest(document))
    assert (first, joined(rest)) == ([TEXTS[0]], [text])


def test_closing_a_stream_stops_the_model_and_a_fault_reaches_the_reader(tasks):
    task, threads = tasks["gpt2"], threading.active_count()
    with Forwards(task.model) as forwards:
        steps = stream(task, TEXTS[0], max_new_tokens=200, ignore_eos=True)
        next(steps)
        steps.close()
    assert len(forwards) <= 2

    steps = stream(task, TEXTS[0], max_new_tokens=200, ignore_eos=True)
    next(steps)
    poison = task.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits * torch.nan)
    with poison, pytest.raises(RuntimeError, match="NaN"):
        list(steps)
    assert threading.active_count() == threads


def test_stops_end_one_text_of_a_batch(paths, tasks):
    task, sampled = tasks["gpt2"], {"max_new_tokens": 30, "seed": 1, "temperature": 2}
    whole = new_text(task, TEXTS[0], **sampled)
    word = re.search("[a-z]{3}", whole[8:])[0]

    for name in ("stop_sequences", "stop_sequence", "stop_strings"):
        assert joined(stream(task, TEXTS[0], **sampled, **{name: [word]})) == [whole[: whole.index(word)]]
    for setting in (rf"""["\d{{9}}", '{word[:2]}[{word[2]}]']""", word):
        cut = new_text(load(paths["gpt2"], stop_sequence=setting), TEXTS[0], **sampled)
        assert word in cut
        assert whole.startswith(cut)
        assert len(cut) < len(whole)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_streaming_utils_stream_a_handlers_own_model(name, tasks, caplog):
    task = tasks[name]
    model, tokenizer, generate = task.model, task.tokenizer, StreamingUtils.get_stream_generator("Accelerate")
    greedy = [generated(task, text, max_new_tokens=50)[0] for text in TEXTS[:2]]

    assert joined(generate(model, tokenizer, TEXTS[:2], "cpu", watermark=True)) == greedy
    assert 'ignores the parameter(s) "watermark"' in caplog.text
    first, *rest = StreamingUtils.use_hf_default_streamer(model, tokenizer, TEXTS[:2], None, max_new_tokens=50)
    assert (first, joined(rest)) == (TEXTS[:2], greedy)

    def sampled(seed):
        torch.manual_seed(seed)
        return joined(generate(model, tokenizer, TEXTS[:1], "cpu", top_p=0.99, max_new_tokens=12))

    assert sampled(1) == sampled(1) != sampled(2)
    with pytest.raises(InvalidRequest, match="must be a list"):
        generate(model, tokenizer, TEXTS[0], "cpu")
    with pytest.raises(ValueError, match="one of Accelerate"):
        StreamingUtils.get_stream_generator("TensorRT")
