from typing import Annotated

import typer

from dicomnode.cli.environment import get_local_actor, open_node_store
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_line, print_table


def command(
    words: Annotated[
        list[str], typer.Argument(metavar="WORD...", help="A case must have them all.")
    ],
    config: ConfigOption = None,
    count: Annotated[int, typer.Option(help="How many lesions.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """Find lesions by the words of their reports."""
    from dicomnode.search.words import find_cases

    with open_node_store(config) as store:
        result = find_cases(store, " ".join(words), count, get_local_actor())
    if as_json:
        print_json(result.model_dump())
    elif result.cases:
        rows = (
            (
                case.case_code,
                case.site_text,
                case.measure,
                case.outcome["term"] if case.outcome else "",
                case.lesion,
            )
            for case in result.cases
        )
        print_table(("Case", "Site", "Size", "Outcome", "Lesion"), rows)
        if result.more:
            print_line("More lesions match: add a word, or raise --count.")
    else:
        print_line("No lesion has all those words in its reports.")
