"""The HTML evaluation report: scores, curves, and pictures of the best and worst rankings."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from dicomnode import models
from dicomnode.rendering.display import Scene, choose_display
from dicomnode.rendering.panel import draw_panel
from dicomnode.research.collection import CaseCollection
from dicomnode.research.evaluation import MethodResult, format_legend, format_table
from retrieval.evaluation.ground_truth import MIN_RELEVANT_SIMILARITY
from retrieval.evaluation.measures import MAX_RANK, RECALL_LEVELS
from retrieval.geometry import Box, Point, Volume
from retrieval.learning.cases import LazyCase
from retrieval.petct.thorax import find_thorax
from retrieval.progress import ProgressCallback, track_items

EXAMPLE_COUNT = 3
HIT_COUNT = 5
_PICTURE_PX = 240
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .35rem .6rem; border-bottom: 1px solid #d5dae1 }
ul, footer { color: #566170; font-size: .9rem }
img { width: 100%; display: block }
.answer { display: grid; grid-template-columns: repeat(6, 1fr); gap: .5rem; margin: 1rem 0;
          break-inside: avoid }
figure { margin: 0; border-top: 5px solid #1c2430; font-size: .8rem; overflow-wrap: anywhere }
.relevant { border-color: #0072b2 } .irrelevant { border-color: #d55e00 }
"""


def render_report(
    collection: CaseCollection,
    results: list[MethodResult],
    jitter: float,
    progress: ProgressCallback,
) -> str:
    """Return self-contained HTML that names cases by row, never by patient.

    `jitter` is the fraction of a box's width by which `results` moved its faces.
    """
    header, rows = format_table(results, jitter)
    notes = [*format_legend(collection), *(f"{r.title}: {r.model_note}." for r in results)]
    best = max(results[1:], key=lambda result: result.measures["MAP"].mean)
    body = [
        "<h1>How well each method finds similar cases</h1>",
        f"<p>{escape(str(collection))}.</p>",
        f"<table><tr>{_render_elements('th', header)}</tr>",
        *(f"<tr>{_render_elements('td', row)}</tr>" for row in rows),
        f"</table><ul>{_render_elements('li', notes)}</ul>",
        "<h2>Curves</h2>",
        _render_image(_plot_curves(results), "svg+xml", "Precision by recall, and nDCG by rank"),
        *_render_examples(collection, best, progress),
        f"<footer>{escape(models.DISCLAIMER)}</footer>",
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>Evaluation of similar-case search</title><style>{_STYLE}</style>\n"
    ) + "\n".join(body)


def _render_elements(tag: str, texts: Sequence[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _render_image(content: bytes, subtype: str, alt: str) -> str:
    source = f"data:image/{subtype};base64,{b64encode(content).decode()}"
    return f'<img alt="{escape(alt)}" src="{source}">'


def _plot_curves(results: Sequence[MethodResult]) -> bytes:
    """Draw each method's mean over queries. The best also gets its quartiles, as in the paper."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.set(title="Precision-recall", xlabel="Recall", ylabel="Precision")
    right.set(title="nDCG", xlabel="Rank", ylabel="nDCG", xticks=[1, 5, 10, 15, 20])
    ranked = sorted(results, key=lambda result: -result.measures["MAP"].mean)
    for rank, result in enumerate(ranked):
        colour = "grey" if result.name == "chance" else colormaps["tab10"](rank % 10)
        line_style = "--" if result.name == "chance" else "-" if rank < 10 else ":"
        for axes, x, rows in (
            (left, RECALL_LEVELS, result.scores.precision_at_recall),
            (right, np.arange(MAX_RANK) + 1, result.scores.ndcg),
        ):
            rows = rows[~np.isnan(rows[:, 0])]
            axes.plot(x, rows.mean(axis=0), line_style, color=colour, label=result.title)
            if rank == 0:
                quartiles = np.quantile(rows, [0.25, 0.75], axis=0)
                label = "middle half of its queries"
                axes.fill_between(x, *quartiles, color=colour, alpha=0.12, lw=0, label=label)
            axes.set_ylim(0, 1.02)
            axes.grid(alpha=0.3)
    figure.legend(*left.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(buffer := BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _render_examples(
    collection: CaseCollection, result: MethodResult, progress: ProgressCallback
) -> list[str]:
    """Render the best and worst rankings by nDCG, among queries that have a relevant case."""
    queries = np.flatnonzero(~np.isnan(result.scores.average_precision))
    queries = queries[np.argsort(result.scores.ndcg[queries, HIT_COUNT - 1], kind="stable")]
    count = min(EXAMPLE_COUNT, (len(queries) + 1) // 2)
    truth = collection.truth
    legend = f"Under each hit: how alike it is to the query by the {truth.kind}, not by the method."
    legend += f" Ratings are {', '.join(truth.rating_names)}." if truth.rating_names else ""
    parts = [f"<h2>Answers</h2><p>{escape(legend)}</p>"]
    for heading, selected in (("Best", queries[::-1][:count]), ("Worst", queries[:count])):
        parts.append(f"<h3>{heading} answers of {escape(result.title)}</h3>")
        for query in track_items(selected.tolist(), "drawing", progress):
            hits = [hit for hit in result.scores.hits[query, :HIT_COUNT].tolist() if hit >= 0]
            parts.append(f'<div class="answer">{_render_ranking(collection, query, hits)}</div>')
    return parts


def _format_caption(collection: CaseCollection, case_index: int) -> list[str]:
    truth = collection.truth
    lines = [] if truth.labels is None else [str(truth.labels[case_index])]
    if truth.ratings is not None and not np.isnan(ratings := truth.ratings[case_index]).any():
        lines.append("rated " + " ".join(f"{rating:.2g}" for rating in ratings))
    return [line for line in (*lines, collection.cases[case_index].name) if line]


def _render_ranking(collection: CaseCollection, query: int, hits: Sequence[int]) -> str:
    similarity, figures = collection.truth.compute_similarities(query), []
    scenes = [_load_scene(collection.cases[case]) for case in (query, *hits)]
    display = choose_display(*scenes)
    for rank, (case, scene) in enumerate(zip((query, *hits), scenes, strict=True)):
        style, heading = "query", "Query"
        if rank:
            style = "relevant" if similarity[case] >= MIN_RELEVANT_SIMILARITY else "irrelevant"
            heading = f"{rank}. {style}, {similarity[case]:.0%} alike"
        panel = draw_panel(scene, _PICTURE_PX, display)
        panel.save(buffer := BytesIO(), "JPEG", quality=90, subsampling=0)
        lines = "<br>".join(map(escape, _format_caption(collection, case)))
        figures.append(
            f'<figure class="{style}">{_render_image(buffer.getvalue(), "jpeg", heading)}'
            f"<figcaption><b>{heading}</b><br>{lines}</figcaption></figure>"
        )
    return "".join(figures)


def _load_scene(case: LazyCase[Any]) -> Scene:
    ct, box_or_suv = case.load()
    if isinstance(box_or_suv, Box):
        return Scene(ct, None, models.LesionCase("", "", 0, box_or_suv.centre, (), box_or_suv))
    origin = case.compute_cached(_find_focus)
    return Scene(ct, box_or_suv, models.PetCtCase("", "", 0, origin, ()))


def _find_focus(ct: Volume, suv: Volume) -> Point:
    layout = find_thorax(ct, suv).layout
    return layout.get_origin_mm(layout.key_slice)
