"""Fields of OpenAI, vLLM, TGI and transformers that bear on the answer, and so are never merely ignored.

A parser reads what its route honours, and then calls `refuse_unread`. To support a field, read it.
"""

from .fields import Fields
from .request import InvalidRequest

# Each field, with the values at which it asks for nothing. Null and false never ask for anything.
NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    # OpenAI
    **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    **dict.fromkeys(("functions", "tools"), ([],)),
    **dict.fromkeys(("function_call", "tool_choice"), ("none", "auto")),
    **dict.fromkeys(("n", "best_of"), (1, "1")),
    "echo": (),
    "modalities": (["text"], []),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    # vLLM
    **dict.fromkeys(("use_beam_search", "prompt_logprobs", "prompt_embeds", "watermarking"), ()),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "documents", "logits_processors", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "repetition_detection", "vllm_xargs"), ({},)),
    "chat_template": ("",),
    "thinking_token_budget": (-1,),
    "truncation_side": ("left",),
    # TGI
    **dict.fromkeys(("watermark", "decoder_input_details", "return_full_text"), ()),
    **dict.fromkeys(("guideline", "tool_prompt"), ("",)),
    "top_n_tokens": (0,),
    # transformers
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), (1, "1")),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("max_length", "max_time"), ()),
    "encoder_repetition_penalty": (1,),
    "sequence_bias": ([], {}),
}
SAMPLING_PARAMETERS = {
    *("max_new_tokens", "max_tokens", "max_completion_tokens", "min_tokens", "min_new_tokens", "min_length"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_sequences", "stop_token_ids", "eos_token_id", "ignore_eos", "ignore_eos_token"),
    *("include_stop_str_in_output", "truncate", "truncate_prompt_tokens"),
    *("return_full_text", "decoder_input_details", "top_n_tokens"),
}


def refuse_unread(fields: Fields, length_field: str) -> None:
    """`length_field` is the route's name for the most tokens to generate."""
    for name in fields.unread():
        if name == "max_length" and fields.find(length_field)[1] is not None:
            continue  # As in transformers, the other wins.
        if name in NO_OP_VALUES and fields.find(name)[1] not in NO_OP_VALUES[name]:
            hint = f"; set `{length_field}`" if name == "max_length" else " above 1" * ("1" in NO_OP_VALUES[name])
            raise InvalidRequest(f"`{name}` is not supported{hint}", name)


def refuse_misplaced(fields: Fields, place: str) -> None:
    """For sampling parameters at the wrong level of a body. `place` says where they go."""
    for name in fields.unread():
        if name in SAMPLING_PARAMETERS:
            raise InvalidRequest(f"`{name}` belongs {place}", name)
