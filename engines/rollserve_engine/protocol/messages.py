"""Every message, also under its name in the first release, for the back ends that users have written."""

# ruff: noqa: F403
from .base import *
from .config import *
from .config import EngineConfig, HandlerConfig, SwarmConfig
from .control import *
from .control import StartupFailed
from .generate import *
from .generate import ChatPrompt, GeneratedToken
from .invoke import *
from .invoke import ReplyChunk, ReplyEnd
from .sampling_params import *
from .sampling_params import LoraRequest, SamplingParams

Load, Swarm, Handling, LoadFailed = EngineConfig, SwarmConfig, HandlerConfig, StartupFailed
Parameters, Adapter, Chat, Token = SamplingParams, LoraRequest, ChatPrompt, GeneratedToken
Piece, Ended = ReplyChunk, ReplyEnd
