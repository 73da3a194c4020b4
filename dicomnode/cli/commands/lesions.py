import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer

from dicomnode.cli.environment import audit_action, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_line, print_table
from retrieval.errors import InputError


def command(
    study: Annotated[
        str | None,
        typer.Option(metavar="UID", help="Or an accession number or case code. [default: all]"),
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the stored lesions and detections. `similar` and `label` take their UIDs."""
    from dicomnode.search.lesions import iterate_lesions
    from dicomnode.storage.case_codes import find_study_uid
    from dicomnode.storage.cases import count_lesions

    with open_node_store(config) as store:
        with store.read() as txn:
            study_uid = "" if study is None else find_study_uid(txn, study.strip())
            count = count_lesions(txn, study_uid or "")
        if study_uid is None:
            raise InputError(
                f"no stored study has the UID, accession number or case code {study!r}"
            )
        audit_action(store, "lesions", study=study_uid, count=count)
        lesions = iterate_lesions(store, study_uid)
        if as_json:
            _print_lesions_as_json(lesions)
        elif rows := list(map(_format_row, lesions)):
            print_table(("Lesion", "Study", "Source", "Site", "Box (mm)", "Outcome"), rows)
        else:
            print_line("No lesions.")


def _print_lesions_as_json(lesions: Iterable[Mapping[str, Any]]) -> None:
    """Print each lesion on a line as it is read, since all of them may take gigabytes."""
    print('{"lesions": [', end="")
    for index, lesion in enumerate(lesions):
        print(",\n" if index else "\n", json.dumps(lesion, allow_nan=False), end="")
    print("\n]}")


def _format_row(lesion: Mapping[str, Any]) -> tuple[str, ...]:
    box, outcome = lesion["box"], lesion["outcome"]["term"] if lesion["outcome"] else ""
    size = " × ".join(f"{high - low:.0f}" for low, high in zip(box[:3], box[3:], strict=True))
    source = lesion["source"] + ("" if lesion["confirmed"] else ", unconfirmed")
    return lesion["uid"], lesion["study"], source, lesion["site"], size, outcome
