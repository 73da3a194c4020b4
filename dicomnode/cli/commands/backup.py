from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli.environment import audit_action, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_line, print_lines, show_progress


def command(
    folder: Annotated[
        Path, typer.Argument(help="A new directory, or an earlier backup to bring up to date.")
    ],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy the data directory as it is now.

    To restore, stop the node, append .old to the data directory's name, and copy the backup to its
    former path. The node then keeps the newer exclusion list from the .old directory.
    """
    from dicomnode.maintenance.backup import create_backup

    with open_node_store(config, must_exist=True) as store, show_progress() as progress:
        result = create_backup(store, folder.absolute(), progress)
        audit_action(store, "backup", to=result.folder, instances=result.instances)
    if as_json:
        print_json(asdict(result))
    else:
        path, count = result.folder, result.instances
        print_line(f"{path} holds {count} objects; {result.copied} files were copied.")
        print_lines(result.problems)
    raise typer.Exit(bool(result.problems))
