"""Finds the answer to a question in a text. transformers 5 has no pipeline for it; the scores are those of 4's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import transformers

from ...schemas.fields import Fields
from ...schemas.request import InvalidRequest
from ..checkpoint import TaskCheckpoint
from ..forward import Row, Tensors, Work
from ..inputs import (
    MAX_ENTRIES,
    by_name,
    check_characters,
    check_count,
    describe,
    open_body,
    read_text,
    reject_unread,
    require_special_tokens,
)
from ..text import TextTask, as_tensors
from .windows import Window, require_offsets, span_of, windows

WINDOW, OVERLAP, ANSWER_TOKENS = 384, 128, 15
MAX_ANSWERS = 100


@dataclass(frozen=True)
class AnswerOptions:
    top_k: int
    window: int
    overlap: int
    answer_tokens: int
    may_be_empty: bool
    whole_words: bool


@dataclass(eq=False)
class Question:
    name: str
    text: str
    context: str


class AnswerCandidates(NamedTuple):
    """The best spans of one window."""

    question: Question
    spans: list[tuple[float, int, int]]  # score, and characters from and to
    no_answer: float


class QuestionAnswering(TextTask):
    def __init__(self, name: str, checkpoint: TaskCheckpoint) -> None:
        super().__init__(name, checkpoint, transformers.AutoModelForQuestionAnswering, ("start_logits", "end_logits"))
        require_offsets(self.tokenizer, name)

    def prepare(self, document: Any) -> Work:
        if isinstance(document, dict) and "question" in document:
            document = {"inputs": document} | document
        entries, parameters = open_body(document, self.name)
        options = self._read_options(parameters)
        require_special_tokens(parameters, self.name)
        reject_unread(parameters, self.name)
        questions = _read_questions(entries)
        check_characters(sum(len(question.text) + len(question.context) for question in questions))

        def finish(candidates: list[AnswerCandidates]) -> list[Any]:
            return [_best(list(group), options) for _, group in groupby(candidates, attrgetter("question"))]

        return Work((row for question in questions for row in self._rows(question, options)), finish)

    def _read_options(self, parameters: Fields) -> AnswerOptions:
        window = min(parameters.integer("max_seq_len", minimum=8) or WINDOW, self.max_length)
        overlap = parameters.integer("doc_stride", minimum=0, maximum=window)
        parameters.find("max_question_len")  # transformers ignored it too, given a tokenizer with offsets
        return AnswerOptions(
            top_k=parameters.integer("top_k", "topk", minimum=1, maximum=MAX_ANSWERS) or 1,
            window=window,
            overlap=min(window // 2, OVERLAP) if overlap is None else overlap,
            answer_tokens=parameters.integer("max_answer_len", minimum=1, maximum=self.max_length) or ANSWER_TOKENS,
            may_be_empty=bool(parameters.flag("handle_impossible_answer")),
            whole_words=parameters.flag("align_to_words") is not False,
        )

    def _rows(self, question: Question, options: AnswerOptions) -> Iterator[Row]:
        context_index = 1 if self.tokenizer.padding_side == "right" else 0  # XLNet reads the context first
        pair = (question.text, question.context) if context_index else (question.context, question.text)
        whole = self.tokenizer(*pair, return_offsets_mapping=True, verbose=False)
        total, context = len(whole["input_ids"]), len(span_of(whole, context_index))
        if not context:
            raise InvalidRequest(f"the context of `{question.name}` has no tokens", "context")
        if total > options.window and total - context + options.overlap >= options.window:
            raise InvalidRequest(
                f"the question of `{question.name}` takes {total - context} tokens and `doc_stride` {options.overlap}, "
                f"which leaves nothing of `max_seq_len`, {options.window}",
                "question",
            )
        bounds = _character_bounds(whole, context_index, options.whole_words)
        for window in windows(whole, context_index, options.window, options.overlap):
            del window.fields["offset_mapping"]
            yield Row(as_tensors(window.fields), partial(self._search, question, options, window, bounds))

    def _search(
        self,
        question: Question,
        options: AnswerOptions,
        window: Window,
        bounds: list[tuple[int, int]],
        outputs: Tensors,
    ) -> AnswerCandidates:
        # The class token takes part in the softmax: pointing at it is how the model says "no answer".
        allowed = torch.tensor([id == self.tokenizer.cls_token_id for id in window.fields["input_ids"]])
        class_position = int(allowed.int().argmax())
        first, last = window.text_span.start, window.text_span.stop
        allowed[first:last] = True
        starts, ends = (outputs[name][0].masked_fill(~allowed, -torch.inf).softmax(0) for name in outputs)
        no_answer = 0.0 if class_position in window.text_span else float(starts[class_position] * ends[class_position])

        scores = torch.outer(starts[first:last], ends[first:last]).triu().tril(options.answer_tokens - 1)
        # More than were asked for, since several spans of tokens may widen to the same words.
        best = scores.flatten().topk(min(2 * options.top_k + 10, scores.numel()))
        spans, offset = [], first + window.shift
        for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            start, end = divmod(index, len(scores))
            if 0 <= end - start < options.answer_tokens:
                spans.append((score, bounds[offset + start][0], bounds[offset + end][1]))
        return AnswerCandidates(question, spans, no_answer)


def _character_bounds(encoding: Any, sequence: int, whole_words: bool) -> list[tuple[int, int]]:
    """For each token of the context, where it, or the word that it is in, starts and ends."""
    bounds: list[tuple[int, int]] = list(encoding["offset_mapping"])
    if whole_words:
        for _, group in groupby(span_of(encoding, sequence), encoding.word_ids().__getitem__):
            word = list(group)
            bounds[word[0] : word[-1] + 1] = [(bounds[word[0]][0], bounds[word[-1]][1])] * len(word)
    return bounds


def _best(candidates: list[AnswerCandidates], options: AnswerOptions) -> Any:
    spans = [span for window in candidates for span in window.spans]
    if options.may_be_empty:
        spans.append((min(window.no_answer for window in candidates), 0, 0))
    scores = {(start, end): score for score, start, end in sorted(spans)}  # The best of equal spans comes last.
    context = candidates[0].question.context
    answers = [
        {"score": score, "start": start, "end": end, "answer": context[start:end]}
        for (start, end), score in sorted(scores.items(), key=lambda item: -item[1])[: options.top_k]
    ]
    return answers if options.top_k > 1 else answers[0]


def _read_questions(entries: list[Any]) -> list[Question]:
    if len(entries) == 1 and isinstance(entries[0], dict) and isinstance(entries[0].get("question"), list):
        texts, context = entries[0]["question"], entries[0].get("context")
        check_count("question", len(texts), MAX_ENTRIES)
        contexts = context if isinstance(context, list) else [context] * len(texts)
        if len(contexts) != len(texts):
            raise InvalidRequest(f"there are {len(texts)} questions but {len(contexts)} contexts", "context")
        entries = [{"question": text, "context": context} for text, context in zip(texts, contexts, strict=True)]
    questions = []
    for name, entry in by_name(entries).items():
        if not isinstance(entry, dict):
            raise InvalidRequest(f'`{name}` must be {{"question": ..., "context": ...}}, not {describe(entry)}', name)
        text, context = (read_text(f"{name}.{key}", entry.get(key)) for key in ("question", "context"))
        if not text.strip():
            raise InvalidRequest(f"the question of `{name}` is empty", "question")
        questions.append(Question(name, text, context))
    return questions
