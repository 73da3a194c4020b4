// What the hits turned out to be, always with the basis on which that is known.

import { h } from "../lib/dom.js";
import { capital } from "../lib/words.js";
import { labelText } from "./labels.js";

/** @import { Label } from "../lib/types.js" */

/**
 * Returns a hit's outcome and its label. A label that only repeats the outcome is shown once.
 * @param {{ outcome: { term: string } | null, outcome_basis: string }} hit
 * @param {Label | null} label
 */
export function createResultLines({ outcome, outcome_basis }, label) {
  if (!outcome) return [labelText(label)];
  const basis = h("small.outcome", capital(outcome_basis));
  const isRepeated = label?.text.toLowerCase() === outcome.term.toLowerCase();
  const term = h("strong", { title: outcome.term }, capital(outcome.term));
  return [h("span.label", term, basis), label && !isRepeated && labelText(label)];
}

/** @param {{ hits: { outcome: object | null }[], outcome_counts: string, outcome_note: string }} answer */
export const createOutcomeCounts = ({ hits, outcome_counts, outcome_note }) =>
  outcome_counts &&
  hits.some(({ outcome }) => outcome) &&
  h("p.outcomes", h("b", outcome_counts), h("small.quiet", outcome_note));
