from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dicomnode.cli.environment import get_local_actor, load_node_settings, require_directory
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json
from retrieval.errors import InputError

_MAX_PNG_HITS = 50
BoxCoordinates = tuple[float, float, float, float, float, float]


def command(
    to: Annotated[
        str,
        typer.Argument(
            metavar="UID",
            help="A mark, lesion, study, series or image; or an accession number or case code.",
        ),
    ],
    config: ConfigOption = None,
    box: Annotated[
        BoxCoordinates | None,
        typer.Option(metavar="X0 Y0 Z0 X1 Y1 Z1", help="A box on that CT, in mm (LPS)."),
    ] = None,
    method: Annotated[str, typer.Option(help="[default: the best for the query]")] = "",
    count: Annotated[int, typer.Option(help="How many studies.")] = 10,
    same_patient: Annotated[
        bool, typer.Option("--same-patient", help="Let the patient's own studies in.")
    ] = False,
    label: Annotated[str, typer.Option(help="Only hits with this label; * and ? match.")] = "",
    site: Annotated[str, typer.Option(help="Only hits at this site, or `unknown`.")] = "",
    words: Annotated[str, typer.Option(help="Only hits whose reports have these words.")] = "",
    unconfirmed: Annotated[
        bool, typer.Option("--unconfirmed", help="Let unconfirmed detections in.")
    ] = False,
    known_outcome: Annotated[
        bool, typer.Option("--known-outcome", help="Only lesions with a known outcome.")
    ] = False,
    prior: Annotated[
        bool, typer.Option("--prior", help="Look for --box in the patient's earlier CTs.")
    ] = False,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="KEYWORD=VALUE", help="Filter as in C-FIND, e.g. StudyDate=20200101-"),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Save the summary, cards and KOSs.")
    ] = None,
    measurements: Annotated[
        bool, typer.Option("--measurements", help="With --save: the SR and the SEG too.")
    ] = False,
    png: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the cards here.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the studies most like a lesion, a PET-CT or one of its slices."""
    from dicomnode.cli.answers import print_answer, save_answer_objects
    from dicomnode.cli.session import open_indexing_node
    from dicomnode.search.answer_objects import render_contact_sheet
    from dicomnode.search.engine import search_similar
    from dicomnode.search.query import SimilarityQuery
    from dicomnode.search.resolution import resolve_name
    from dicomnode.search.summary import summarise_answer
    from retrieval import Box

    if png and count > _MAX_PNG_HITS:
        raise InputError(f"--png draws at most {_MAX_PNG_HITS} hits: lower --count")
    if measurements and not save:
        raise InputError("--measurements needs --save")
    if png:
        require_directory(png.parent)
    keys = dict(map(_parse_filter, where or ()))
    query = SimilarityQuery(
        to,
        box and Box(box[:3], box[3:]),
        method,
        count,
        same_patient,
        label,
        keys,
        known_outcome=known_outcome,
        unconfirmed=unconfirmed,
        words=words,
        searches_prior=prior,
    )
    with open_indexing_node(load_node_settings(config)) as (node, _):
        with node.store.read() as txn:
            query = replace(query, site=site, uid=resolve_name(txn, to.strip()))
        answer = search_similar(node, query, actor=get_local_actor())
        if as_json:
            with node.store.read() as txn:
                print_json(summarise_answer(txn, answer).model_dump())
        else:
            print_answer(answer)
        if save:
            save_answer_objects(node, answer, save, with_measurements=measurements)
        if png:
            png.write_bytes(render_contact_sheet(node, answer))


def _parse_filter(argument: str) -> tuple[str, str]:
    """Split KEYWORD=VALUE. An unknown keyword is an error, since it would drop every hit."""
    from dicomnode.search.browse import COUNT_KEYWORDS, KEYWORDS_BY_LEVEL

    keywords = {k.lower(): k for k in KEYWORDS_BY_LEVEL["STUDY"] if k not in COUNT_KEYWORDS}
    keyword, separator, key = argument.partition("=")
    if not separator or keyword.lower() not in keywords:
        raise InputError(f"--where takes KEYWORD=VALUE, for {', '.join(keywords.values())}")
    return keywords[keyword.lower()], key
