"""Fields of OpenAI, vLLM and TGI that bear on the answer, and so are never merely ignored.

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
    **dict.fromkeys(("n", "best_of", "num_beams", "num_return_sequences"), (0, 1, "1")),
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
    # DJL
    "bad_sequences": ([],),
    # TGI
    "watermark": (),
    **dict.fromkeys(("guideline", "tool_prompt"), ("",)),
}


def refuse_unread(fields: Fields) -> None:
    for name in fields.unread():
        if name in NO_OP_VALUES and fields.find(name)[1] not in NO_OP_VALUES[name]:
            raise InvalidRequest(f"`{name}` is not supported" + " above 1" * ("1" in NO_OP_VALUES[name]), name)
