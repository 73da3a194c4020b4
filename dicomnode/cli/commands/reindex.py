from typing import Annotated

import typer

from dicomnode.cli.environment import audit_action, load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_line


def command(
    config: ConfigOption = None,
    wait: Annotated[bool, typer.Option(help="Stay until the new trees are in use.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Move the node to its newest models and methods. Queries go on meanwhile."""
    from dicomnode.cli.session import open_indexing_node, wait_with_progress
    from dicomnode.storage.generations import GENERATIONS, REINDEXING
    from dicomnode.storage.reindexing import adopt_models

    with open_indexing_node(load_node_settings(config)) as (node, pipeline):
        study_count = adopt_models(node.store, node.settings.index.methods)
        audit_action(node.store, "reindex", studies=study_count)
        if wait and study_count:
            wait_with_progress(node, pipeline, "Reindexing", REINDEXING.count)
        with node.store.read() as txn:
            queued = REINDEXING.count(txn)
            indexes = GENERATIONS.require(txn, "current").index_names
    if as_json:
        print_json({"studies": study_count, "left": queued, "indexes": sorted(indexes)})
    elif queued:
        print_line(
            f"{queued} studies are queued. The node switches to the new trees after the last."
        )
    elif study_count:
        print_line(f"{study_count} studies were described again.")
    else:
        print_line("The trees are up to date.")
