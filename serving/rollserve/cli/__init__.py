"""The `rollserve` command."""

import importlib
import pkgutil
import sys

import click


class Commands(click.Group):
    """Each module here holds the command of its own name, and is imported only when that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command = getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name, None)
        return command if isinstance(command, click.Command) else None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rollserve")
def rollserve() -> None:
    """A rolling-batch model server."""


def main() -> None:
    try:
        sys.exit(rollserve(prog_name="rollserve", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(1)  # as DJL does for bad flags; click's own is 2
    except click.Abort:
        sys.exit(130)
