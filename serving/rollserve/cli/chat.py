"""`rollserve chat`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Any

import click

from ._remote import connected, escape_controls, server_options

if TYPE_CHECKING:
    from ..client.conversation import Conversation

KEYS = "Ctrl-C stops an answer, /clear forgets the conversation, and /exit or Ctrl-D leaves."


@click.command()
@click.argument("url", default="http://127.0.0.1:8080")
@server_options
@click.option("-s", "--system", metavar="TEXT", help="The system prompt.")
@click.option("--max-tokens", type=click.IntRange(1), help="For each answer.")
@click.option("-t", "--temperature", type=click.FloatRange(0), help="0 is greedy.")
@click.option("--top-p", type=click.FloatRange(0, 1))
@click.option("--top-k", type=click.IntRange(1))
@click.option("--repetition-penalty", type=click.FloatRange(0, min_open=True))
@click.option("--seed", type=int)
def chat(url: str, model: str | None, api_key: str | None, insecure: bool, system: str | None, **sampling: Any) -> None:
    """Talk to a running server's model.

    URL is http://127.0.0.1:8080 by default. Piped input is sent as one message, and only the answer is printed.
    Sampling options that are not given are left to the server.
    """
    from ..client.conversation import Conversation

    given = {name: value for name, value in sampling.items() if value is not None}
    with connected(url, model, api_key, insecure) as (endpoint, model):
        conversation = Conversation(endpoint, model, system, given, lambda notice: click.echo(notice, err=True))
        if sys.stdin.isatty():
            click.echo(escape_controls(f"{model} at {endpoint.url}. {KEYS}"), err=True)
            _converse(conversation)
        elif question := sys.stdin.buffer.read().decode(errors="replace").strip():
            _answer(conversation, question)
        else:
            raise click.ClickException("the input is empty")


def _converse(conversation: "Conversation") -> None:
    from ..client.http import ClientError

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing and recall

    while True:
        try:
            question = input("> ").strip()
            if question == "/exit":
                return
            if question == "/clear":
                conversation.history.clear()
            elif question:
                _answer(conversation, question)
        except KeyboardInterrupt:
            click.echo(err=True)
        except EOFError:
            click.echo(err=True)
            return
        except ClientError as error:
            hint = " (/clear forgets the conversation)" if error.status == 400 and conversation.history else ""
            click.echo(escape_controls(f"Error: {error}{hint}"), err=True)


def _answer(conversation: "Conversation", question: str) -> None:
    mid_line, thinking, reason = False, False, None
    try:
        with contextlib.closing(conversation.ask(question)) as chunks:
            for chunk in chunks:
                reason = chunk.finish_reason or reason
                if chunk.reasoning:
                    thinking = True
                    click.secho(escape_controls(chunk.reasoning), nl=False, err=True, dim=True)
                if chunk.text:
                    if thinking:
                        thinking = False
                        click.echo(err=True)
                    mid_line = not chunk.text.endswith("\n")
                    click.echo(escape_controls(chunk.text), nl=False)
    finally:
        if mid_line or thinking:
            click.echo(err=thinking)
    if reason == "length":
        click.echo("(The answer was cut off at the limit of tokens.)", err=True)
