"""Succeeds if /ping gives 200, wherever the container's flags, variables and files have put the server."""

import os
import sys
from pathlib import Path

import click

from rollserve.cli.serve import serve
from rollserve.cli.status import Client
from rollserve.config.properties import ConfigError
from rollserve.config.server import load_server_config


def server_flags() -> list[str]:
    """The init's command line ends with the container's arguments."""
    words = os.fsdecode(Path("/proc/1/cmdline").read_bytes()).removesuffix("\0").split("\0")
    return words[words.index("serve") + 1 :] if "serve" in words else []


def main() -> None:
    try:
        flags = serve.make_context("serve", server_flags()).params
        config = load_server_config(flags["config_file"], [], os.environ, flags["host"], flags["port"])
        Client(config.settings.inference_address, key=None, insecure=True).get("/ping")
    except (click.ClickException, ConfigError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
