"""A generation request, whichever API it came through."""

from dataclasses import dataclass, field, replace

from ..protocol.generate import ChatPrompt, FieldNames, Prompt, PromptImage
from ..protocol.sampling_params import LoraRequest, SamplingParams, ToolCalls

MAX_INPUTS = 256
MAX_CHARACTERS = 6_000_000  # in all of a request's prompts; more than a million tokens


class InvalidRequest(Exception):
    """The client's mistake. The message names the field and says what would be right."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class TooManyCharacters(InvalidRequest):
    pass


def check_characters(name: str, count: int) -> None:
    if count > MAX_CHARACTERS:
        raise TooManyCharacters(f"`{name}` has at least {count} characters; the limit is {MAX_CHARACTERS}", name)


@dataclass
class GenerationRequest:
    prompts: list[Prompt]
    parameters: SamplingParams
    seed_given: bool = False
    copies: int = 1  # texts for each prompt: OpenAI's `n`
    ignored: list[str] = field(default_factory=list)  # fields that have no effect
    adapters: list[LoraRequest | None] = field(default_factory=list)  # one for each prompt, or empty
    tool_calls: ToolCalls | None = None  # those that a chat's output may hold
    names: FieldNames = field(default_factory=FieldNames)
    include_reasoning: bool = True
    only_tokenize: bool = False  # It ends with `Tokenized`, its one event, and takes no slot in a batch.
    with_pieces: bool = False  # as in `Tokenize`

    def __post_init__(self) -> None:
        if self.outputs > MAX_INPUTS:
            raise InvalidRequest(f"the request asks for {self.outputs} texts; the limit is {MAX_INPUTS}")
        if self.characters > MAX_CHARACTERS:
            raise InvalidRequest(f"the prompts have {self.characters} characters in all; the limit is {MAX_CHARACTERS}")
        constraint, bad = self.parameters.constraint, self.parameters.bad_sequences
        if bad and constraint and constraint.choices:  # A text that had begun a forbidden choice could not go on.
            constraint.choices = [choice for choice in constraint.choices if not any(text in choice for text in bad)]
            if not constraint.choices:
                raise InvalidRequest(f"`bad_sequences` forbids every choice of `{constraint.source}`", "bad_sequences")

    @property
    def outputs(self) -> int:
        return len(self.prompts) * self.copies

    @property
    def characters(self) -> int:
        return sum(map(len, self.prompts)) * self.copies

    @property
    def images(self) -> list[PromptImage]:
        return [image for prompt in self.prompts if isinstance(prompt, ChatPrompt) for image in prompt.images]

    def parameters_for(self, index: int) -> SamplingParams:
        """With the client's seed, each prompt gets the text that it would get alone. Otherwise all seeds differ."""
        seed = self.parameters.seed + (index % self.copies if self.seed_given else index)
        adapter = self.adapters[index // self.copies] if self.adapters else None
        return replace(self.parameters, seed=seed, adapter=adapter)
