from typing import Annotated

import typer

from dicomnode.cli.environment import get_local_actor, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import format_count, print_json, print_line


def command(
    uids: Annotated[
        list[str], typer.Argument(metavar="UID...", help="As a problem in `status` starts.")
    ],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Dismiss a study's problems, and abandon its tasks that have failed."""
    from dicomnode.maintenance.status import dismiss_problems

    with open_node_store(config, must_exist=True) as store:
        count = sum(dismiss_problems(store, uid.strip(" :"), get_local_actor()) for uid in uids)
    if as_json:
        print_json({"dismissed": count})
    else:
        print_line(f"Dismissed {format_count(count, 'problem')}.")
