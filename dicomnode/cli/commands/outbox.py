from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli.environment import load_node_settings, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption
from retrieval.errors import InputError


def command(
    study: Annotated[str, typer.Argument(metavar="[STUDY_UID]", help="[default: all]")] = "",
    config: ConfigOption = None,
    most: Annotated[int, typer.Option(min=1, max=10**6, help="How many to list.")] = 50,
    show: Annotated[
        int | None, typer.Option(metavar="NUMBER", help="Print that answer's hits instead.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="With --show: save its objects here.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the answers on their way to peers, why any is stuck or not filed, and the latest."""
    from dicomnode.cli.delivery import print_outbox_rows, show_listed_answer
    from dicomnode.routing.listing import list_outbox_rows

    if show is not None:
        if study:
            raise InputError("give either STUDY_UID or --show, not both")
        show_listed_answer(load_node_settings(config), show, save, as_json)
        return
    if save:
        raise InputError("--save needs --show")
    with open_node_store(config) as store, store.read() as txn:
        outbox_rows = list_outbox_rows(txn, study.strip(), most)
    print_outbox_rows(outbox_rows, as_json)
