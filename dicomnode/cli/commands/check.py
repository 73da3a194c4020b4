from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from dicomnode.cli.environment import get_local_actor, load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import format_count, print_json, print_line, print_lines, show_progress

_RESTORE_HINT = (
    "If a backup has a file named below, copy it back first: a repair gives its object up."
)


def command(
    config: ConfigOption = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend what is found, from the files.")
    ] = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Make catalogue and trees anew, even if sound.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Verify files, catalogue and trees. Exits 1 if a fault is left."""
    repair = repair or rebuild
    report = _run_check(config, repair, rebuild)
    if as_json:
        print_json(report)
    else:
        print_lines(report["repaired"], "Repaired: ")
        print_lines(report["notes"] + report["problems"])
        if report["problems"]:
            print_line("Faults are left." if repair else "To mend them: dicomnode check --repair")
        else:
            print_line(f"{report['files']} files, the catalogue and the trees are sound.")
    raise typer.Exit(bool(report["problems"]))


def _run_check(config: Path | None, is_repair: bool, rebuild: bool) -> dict[str, Any]:
    from dicomnode.cli.session import open_indexing_node, wait_with_progress
    from dicomnode.maintenance import check, repair
    from dicomnode.node import Node
    from dicomnode.storage.generations import GENERATIONS
    from dicomnode.storage.job_queue import count_awaited_jobs
    from dicomnode.storage.recovery_copy import acquire_maintenance_lock
    from dicomnode.storage.tables import Txn

    def count_remaining(txn: Txn) -> int:
        return count_awaited_jobs(txn) or int(not GENERATIONS.has(txn, "current"))

    settings = load_node_settings(config, must_exist=True)
    is_corrupt = repair.is_catalogue_corrupt(settings.data)
    corruption = ["the catalogue is damaged or gone"] if is_corrupt else []
    report: dict[str, Any] = {"files": 0, "problems": [], "repaired": [], "notes": []}
    if corruption and not is_repair:
        return report | {"problems": corruption}
    with acquire_maintenance_lock(settings.data) if is_repair else nullcontext():
        if corruption:
            outcome, is_saved = repair.recover_catalogue(settings.data)
            report["notes" if is_saved else "problems"].append(outcome)
        with Node(settings) as node, show_progress() as progress:
            findings = check.check_data_directory(node, progress)
            if not (rebuild or (is_repair and findings.repairable_messages)):
                report["notes"] += [_RESTORE_HINT] if findings.lost_instances else []
                return report | {"files": findings.file_count, "problems": findings.messages}
            repair.repair_data_directory(node, findings, get_local_actor(), rebuild, progress)
    report["repaired"] = corruption or findings.repairable_messages
    if findings.lost_instances:
        report["notes"].append(
            f"The node has lost {format_count(len(findings.lost_instances), 'object')}. "
            "Have each sent again, or copy its file back from a backup and repair once more."
        )
    settings = load_node_settings(config, must_exist=True)  # they may have changed meanwhile
    with open_indexing_node(settings) as (node, pipeline):
        wait_with_progress(node, pipeline, "Describing", count_remaining)
        report["problems"] += check.list_table_faults(node) + node.store.spool.list_problems()
    return report | {"files": findings.file_count - len(findings.corrupt_files)}
