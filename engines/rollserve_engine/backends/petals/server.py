"""Petals' own server, kept off the internet, and given the checkpoint in the form that it understands."""

import json
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from hivemind.p2p import P2PDaemonError
from petals.data_structures import ServerState
from petals.server import from_pretrained
from petals.server.reachability import ReachabilityProtocol
from petals.server.server import Server
from petals.utils.convert_block import QuantType
from torch import Tensor

from ...generation.backend import LoadError
from ...metadata.petals import context_length, signature, translate
from .model_parts import read_block
from .shims import NO_NAT_OR_RELAY

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
UPDATE_PERIOD, RECORD_SECONDS, HEALTH_PERIOD = 10, 60, 5


def _device(arguments: dict[str, Any]) -> str:
    gpus = torch.cuda.device_count()
    return str(arguments["device"] or (f"cuda:{arguments['index'] % gpus}" if gpus else "cpu"))


def serve(
    arguments: dict[str, Any], on_loading: Callable[[int], None], on_ready: Callable[[str, Callable[[], object]], None]
) -> None:
    """`on_ready` gets the server's peer id, and a function that tells the swarm that it is going offline."""
    torch.set_num_threads(arguments["threads"])
    folder, (start, end), device = Path(arguments["path"]), arguments["blocks"], _device(arguments)
    config = json.loads((folder / "config.json").read_bytes())

    def read(_: str, prefix: str, **options: object) -> dict[str, Tensor]:
        block = int(prefix.split(".")[-2])
        on_loading(block)
        return read_block(folder, block)

    # Its own reader wants the old names, and takes a damaged file as a reason to download for ever.
    from_pretrained._load_state_dict_from_repo = read
    ReachabilityProtocol.attach_to_dht = lambda dht: None  # a second daemon, which dials whom strangers name
    with tempfile.TemporaryDirectory() as translated:
        Path(translated, "config.json").write_text(json.dumps(translate(config)))
        try:
            server = Server(
                converted_model_name_or_path=translated,
                initial_peers=arguments["peers"],
                dht_prefix=arguments["prefix"],
                public_name=signature(config),
                block_indices=f"{start}:{end}",
                device=device,
                torch_dtype=DTYPES.get(arguments["dtype"], "float32" if device == "cpu" else "auto"),
                quant_type=QuantType.NONE,
                attn_cache_tokens=arguments["cache_tokens"],
                inference_max_length=min(arguments["cache_tokens"], context_length(config)),
                max_batch_size=arguments["cache_tokens"],
                num_handlers=1,
                update_period=UPDATE_PERIOD,
                expiration=RECORD_SECONDS,
                mean_balance_check_period=HEALTH_PERIOD,
                host_maddrs=[arguments["listen"]],
                throughput=1.0,  # or it runs a speed test on the internet
                skip_reachability_check=True,
                reachable_via_relay=False,
                **NO_NAT_OR_RELAY,
            )
        except P2PDaemonError as error:
            raise LoadError(f"cannot join the swarm at {', '.join(arguments['peers'])}: {error}") from error

    def report_ready() -> None:
        while server.module_container is None:
            server.stop.wait(0.05)
        on_ready(
            server.dht.peer_id.to_base58(), lambda: server.module_container.dht_announcer.announce(ServerState.OFFLINE)
        )

    threading.Thread(target=report_ready, daemon=True).start()
    server.run()
