from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_line
from retrieval.errors import InputError


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Marks or PET images.")],
    config: ConfigOption = None,
    sender: Annotated[str, typer.Option(metavar="AE_TITLE", help="As if it sent them.")] = "",
    as_json: JsonOption = False,
) -> None:
    """Show what the rules would do with a file. Nothing is stored or sent."""
    from dicomnode.routing.dry_run import try_rules
    from dicomnode.settings import load_settings

    settings = load_settings(config)
    if not settings.rules:
        raise InputError("the settings hold no [[rules]] to try")
    trials = [try_rules(settings, path, sender) for path in files]
    if as_json:
        print_json({"files": [asdict(trial) for trial in trials]})
        return
    for trial in trials:
        print_line(f"{trial.file}: {trial.holds}")
        for result in trial.rules:
            print_line(f"  rule {result.rule}: {'yes' if result.sends else 'no'}, {result.text}")
