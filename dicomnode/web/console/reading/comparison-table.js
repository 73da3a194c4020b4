// The facts of the query and of a hit side by side, which a reader can check on the images.

import { h } from "../lib/dom.js";
import { capital } from "../lib/words.js";

/** @typedef {{ name: string, query: string, hit: string, agrees: boolean | null }} ComparisonRow */

/**
 * Each fact is a column, since the space below the images is wide and low.
 * @param {ComparisonRow[]} facts
 */
export function createComparisonTable(facts) {
  /**
   * @param {string} title
   * @param {"query" | "hit"} side
   */
  const createRow = (title, side) =>
    h("tr", h("th", { scope: "row" }, title), facts.map((fact) => h("td", capital(fact[side]))));
  const headings = facts.map(({ name, agrees }) =>
    h("th", { scope: "col" }, name, agrees !== null && h(agrees ? "span.closeness" : "span.warning", agrees ? " · alike" : " · differs")),
  );
  return h(
    "table.comparison",
    { ariaLabel: "Side by side" },
    h("thead", h("tr", h("td"), headings)),
    h("tbody", createRow("This study", "query"), createRow("Similar case", "hit")),
  );
}
