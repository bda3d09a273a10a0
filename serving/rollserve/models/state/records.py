"""What is saved."""

from dataclasses import dataclass, field

from ...planning.placement import Device
from ..bounds import Bounds
from ..registration import ModelRegistration

Key = tuple[str, str | None]  # a model's name and version


@dataclass(frozen=True)
class SavedAdapter:
    src: str | None  # None: it is one of the model's own, and only its flags were changed
    preload: bool
    pin: bool


@dataclass
class SavedModel:
    """The changes to one model. The model's replacements share the object."""

    registration: ModelRegistration | None = None  # None: the server's own settings or the store bring it
    bounds: dict[Device, Bounds] = field(default_factory=dict)
    adapters: dict[str, SavedAdapter] = field(default_factory=dict)
    removed_adapters: set[str] = field(default_factory=set)  # of the model's own


@dataclass
class SavedState:
    models: dict[Key, SavedModel] = field(default_factory=dict)
    removed: dict[Key, str] = field(default_factory=dict)  # models that the server would start with, and their URLs
