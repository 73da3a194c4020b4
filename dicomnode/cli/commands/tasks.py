from typing import TYPE_CHECKING, Annotated

import typer

from dicomnode.cli.environment import get_local_actor, load_node_settings, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_listing
from retrieval.errors import ReportableError

if TYPE_CHECKING:
    from dicomnode.routing.listing import TaskRow


command = typer.Typer(help="List, retry and dismiss deferred work.", rich_markup_mode=None)

_TASK_ID_HELP = "As `tasks list` shows them."


@command.command("list")
def list_tasks(
    config: ConfigOption = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that have failed.")] = False,
    most: Annotated[int, typer.Option(min=1, max=10**6, help="How many to list.")] = 100,
    as_json: JsonOption = False,
) -> None:
    """List answers to send, series to fetch, failed jobs and other deferred work."""
    from dicomnode.routing.listing import list_task_rows

    with open_node_store(config) as store, store.read() as txn:
        rows = list_task_rows(txn, most, failed_only=failed)
    _print_rows(rows, as_json)


@command.command("retry")
def retry_tasks(
    task_ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help=f"{_TASK_ID_HELP} [default: all that have failed]"),
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Attempt tasks now, and say how each went. Exits 1 if any is not done."""
    from dicomnode.cli.delivery import wait_for_attempts
    from dicomnode.cli.session import open_indexing_node
    from dicomnode.maintenance import resolution

    with open_indexing_node(load_node_settings(config)) as (node, pipeline):
        retried = resolution.retry_tasks(node.store, task_ids or (), get_local_actor())
        rows = wait_for_attempts(node, pipeline, retried)
    _print_rows(rows, as_json)
    if unfinished := [row for row in rows if row.state != "done"]:
        first = unfinished[0]
        reason = "it runs when a node serves" if first.state == "pending" else first.error
        raise ReportableError(f"task {first.id} is {first.state}: {reason}")


@command.command("dismiss")
def dismiss_tasks(
    task_ids: Annotated[list[str], typer.Argument(metavar="ID...", help=_TASK_ID_HELP)],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Abandon tasks. A dismissed answer is not sent, and a dismissed series is not fetched."""
    from dataclasses import replace

    from dicomnode.maintenance import resolution
    from dicomnode.routing.listing import create_task_row

    with open_node_store(config, must_exist=True) as store:
        dismissed = resolution.dismiss_tasks(store, task_ids, get_local_actor())
        with store.read() as txn:
            rows = [create_task_row(txn, task) for task in dismissed]
    _print_rows([replace(row, state="dismissed", next_attempt=None) for row in rows], as_json)


def _print_rows(rows: list[TaskRow], as_json: bool) -> None:
    print_listing(
        rows,
        "tasks" if as_json else None,
        ("Task", "Kind", "State", "Peer", "Study", "Failures", "Next attempt", "Last error"),
        lambda r: (
            r.id,
            r.kind,
            r.state,
            r.peer,
            r.study,
            r.failures,
            r.next_attempt or "",
            r.error,
        ),
        "No tasks.",
    )
