"""Petals' own server, kept off the internet, and given the checkpoint in the form that it understands."""

import json
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from hivemind.p2p import P2PDaemonError
from petals.data_structures import ServerState
from petals.server import from_pretrained
from petals.server.reachability import ReachabilityProtocol
from petals.server.server import Server
from petals.utils.convert_block import QuantType
from torch import Tensor

from ....metadata.petals import BLOCK_WEIGHT, context_length, signature, translate
from ..model.weights import read_part
from ..shims import NO_NAT_OR_RELAY
from .arguments import RECORD_SECONDS, UPDATE_PERIOD, OnReady, ServerArguments

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
HEALTH_PERIOD = 5


def serve(arguments: ServerArguments, on_loading: Callable[[int], None], on_ready: OnReady) -> None:
    torch.set_num_threads(arguments.threads)
    folder, device = Path(arguments.path), arguments.chosen_device
    config = json.loads((folder / "config.json").read_bytes())
    cache_tokens = arguments.cache_for(context_length(config))

    def read(_: str, prefix: str, **options: object) -> dict[str, Tensor]:
        block = int(prefix.split(".")[-2])
        on_loading(block)
        return {BLOCK_WEIGHT.sub(r"\2", name): weight.clone() for name, weight in read_part(folder, [block]).items()}

    # Its own reader wants the old names, and takes a damaged file as a reason to download for ever.
    from_pretrained._load_state_dict_from_repo = read
    ReachabilityProtocol.attach_to_dht = lambda dht: None  # a second daemon, which dials whom strangers name
    with tempfile.TemporaryDirectory() as translated:
        Path(translated, "config.json").write_text(json.dumps(translate(config)))
        try:
            server = Server(
                converted_model_name_or_path=translated,
                initial_peers=arguments.peers,
                dht_prefix=arguments.prefix,
                public_name=signature(config),
                block_indices=f"{arguments.start}:{arguments.end}",
                device=device,
                torch_dtype=DTYPES.get(arguments.dtype, "float32" if device == "cpu" else "auto"),
                quant_type=QuantType.NONE,
                attn_cache_tokens=cache_tokens,
                inference_max_length=min(cache_tokens, context_length(config)),
                max_batch_size=cache_tokens,
                num_handlers=1,
                update_period=UPDATE_PERIOD,
                expiration=RECORD_SECONDS,
                mean_balance_check_period=HEALTH_PERIOD,
                host_maddrs=[arguments.listen],
                throughput=1.0,  # or it runs a speed test on the internet
                skip_reachability_check=True,
                reachable_via_relay=False,
                **NO_NAT_OR_RELAY,
            )
        except P2PDaemonError as error:
            raise arguments.cannot_join(error) from error

    def report_ready() -> None:
        while server.module_container is None:
            server.stop.wait(0.05)
        on_ready(
            server.dht.peer_id.to_base58(), lambda: server.module_container.dht_announcer.announce(ServerState.OFFLINE)
        )

    threading.Thread(target=report_ready, daemon=True).start()
    server.run()
