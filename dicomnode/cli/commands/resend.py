from typing import Annotated

import typer

from dicomnode.cli.environment import load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption
from retrieval.errors import InputError


def command(
    numbers: Annotated[
        list[int] | None,
        typer.Argument(metavar="[ANSWER]...", help="As `outbox` lists them, even if sent before."),
    ] = None,
    config: ConfigOption = None,
    drop: Annotated[bool, typer.Option("--drop", help="Give these answers up instead.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Send them with today's labels, as replacements.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Try again now all that is stuck, and send the named answers once more."""
    from dicomnode.cli import delivery

    if drop and replace:
        raise InputError("--drop and --replace exclude each other")
    if (drop or replace) and not numbers:
        raise InputError(f"--{'drop' if drop else 'replace'} takes the numbers of answers")
    settings, unique_numbers = load_node_settings(config), dict.fromkeys(numbers or ())
    if replace:
        rows = delivery.replace_answers(settings, unique_numbers)
    else:
        rows = delivery.resend_answers(settings, unique_numbers, drop=drop)
    delivery.print_outbox_rows(rows, as_json)
    delivery.raise_if_stuck(rows)
