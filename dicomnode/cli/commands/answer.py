from typing import Annotated

import typer

from dicomnode.cli.environment import load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_line
from retrieval.errors import InputError


def command(
    uid: Annotated[str, typer.Argument(metavar="UID", help="A study, or anything in it.")],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Have the rules answer a stored study, as if it had just come. No answer goes twice."""
    from dicomnode.cli import delivery
    from dicomnode.cli.session import open_indexing_node
    from dicomnode.routing.listing import list_outbox_rows
    from dicomnode.storage.catalogue import resolve_study_uid
    from dicomnode.storage.diagnostics import get_diagnostics
    from dicomnode.storage.tasks import get_task

    with open_indexing_node(load_node_settings(config)) as (node, pipeline):
        delivery.require_rules(node)
        with node.store.read() as txn:
            study_uid = resolve_study_uid(txn, uid.strip())
            if study_uid is None:
                raise InputError(f"nothing with the UID {uid} is stored")
            rows = list_outbox_rows(txn, study_uid)
        sent_before = {row.id for row in rows if row.state not in ("queued", "stuck")}
        delivery.answer_studies(node, pipeline, [study_uid])
        with node.store.read() as txn:
            study_rows = list_outbox_rows(txn, study_uid)
            notes = get_diagnostics(txn, f"rules {study_uid}")
            task = get_task(txn, "evaluate", study_uid)
    new_rows = [row for row in study_rows if row.id not in sent_before]
    earlier_rows = [row for row in study_rows if row.id in sent_before and row.state == "sent"]
    if as_json:
        print_json({"answers": [vars(row) | {"new": row in new_rows} for row in study_rows]})
    elif new_rows:
        delivery.print_outbox_rows(new_rows, as_json)
    elif not task:
        print_line("Nothing was sent.")
    for row in () if as_json else earlier_rows:
        print_line(
            f"{row.peer} already has answer {row.id}, since {row.sent}: "
            f"`dicomnode resend {row.id}` sends it again."
        )
    for note in () if as_json else notes:
        print_line(f"{note.uid}: {note.text}")
    if task and task.state == "waiting":
        raise InputError(
            "not answered yet: the study's patient is disputed, "
            "or a series is being fetched; see `dicomnode status`"
        )
    if task and task.failure_count:
        raise InputError(f"a rule could not answer: {task.error_message}")
    delivery.raise_if_stuck(study_rows)
