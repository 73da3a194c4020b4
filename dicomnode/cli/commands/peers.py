from typing import Annotated

import typer

from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_listing


def command(
    titles: Annotated[
        list[str] | None, typer.Argument(metavar="[AE_TITLE]...", help="[default: all]")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Call each peer, and say what is wrong. Exits 1 if anything is."""
    from dicomnode.network.peer_check import check_peers
    from dicomnode.settings import load_settings

    findings = check_peers(load_settings(config), titles or ())
    print_listing(
        findings,
        "findings" if as_json else None,
        ("Peer", "Service", "Result", ""),
        lambda row: (row.peer, row.service, "ok" if row.ok else "FAILED", row.text),
        "The settings list no [peers].",
    )
    if not all(finding.ok for finding in findings):
        raise typer.Exit(1)
