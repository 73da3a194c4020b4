"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="Settings. [default: ./dicomnode.toml, if any]"),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print JSON, and nothing else, to stdout.")
]
PatientIds = Annotated[
    list[str] | None, typer.Option("--patient", metavar="ID", help="A PatientID. May be repeated.")
]
StudyNames = Annotated[
    list[str] | None,
    typer.Option(
        "--study", metavar="UID", help="Or an accession number or case code. May be repeated."
    ),
]
