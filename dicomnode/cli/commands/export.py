from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli.environment import audit_action, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import format_count, print_json, print_line, show_progress


def command(
    directory: Annotated[Path, typer.Argument(help="A new or empty directory.")],
    unconfirmed: Annotated[
        bool, typer.Option("--unconfirmed", help="Include unconfirmed detections.")
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write pseudonymised lesions, outcomes and descriptors, for research."""
    from dicomnode.research.export import export_lesions

    with open_node_store(config, must_exist=True) as store, show_progress() as progress:
        result = export_lesions(store, directory, progress, unconfirmed=unconfirmed)
        audit_action(store, "export", to=str(directory.absolute()), studies=result.study_uids)
    lesion_count, files = result.lesion_count, result.file_names
    if as_json:
        print_json({"directory": str(directory), "lesions": lesion_count, "files": files})
    else:
        print_line(f"{directory} holds {format_count(lesion_count, 'lesion')}: {', '.join(files)}")
