"""The `rollserve` command."""

import sys

import click

from .serve import serve
from .status import status


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rollserve")
def rollserve() -> None:
    """A rolling-batch model server."""


rollserve.add_command(serve)
rollserve.add_command(status)


def main() -> None:
    try:
        sys.exit(rollserve(prog_name="rollserve", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(1)  # as DJL does for bad flags; click's own is 2
    except click.Abort:
        sys.exit(130)
