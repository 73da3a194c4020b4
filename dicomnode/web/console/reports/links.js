// The links between reports and lesions: how one is shown, and how a reviewer decides it.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { capital, day, joined } from "../lib/words.js";

/**
 * @typedef {object} Link
 * @property {number} report
 * @property {string} key
 * @property {"radiology" | "pathology"} kind
 * @property {"linked" | "review" | "waiting" | "dismissed"} state
 * @property {string} text
 * @property {string} site
 * @property {string} location
 * @property {{ term: string, class: string } | null} outcome
 * @property {string[]} evidence
 * @property {string} reviewer
 * @property {string} date
 *
 * @typedef {{ action: "link" | "unlink" | "dismiss", case?: number, mark?: object }} Decision
 */

/** @param {Pick<Link, "report" | "key">} link */
export const buildLinkPath = (link) => `reports/${link.report}/links/${encodeURIComponent(link.key)}`;

/**
 * @param {Link} link
 * @param {Decision} decision
 */
export const saveDecision = (link, decision) => api.put(buildLinkPath(link), decision);

/** @param {Link} link */
export function formatLinkTitle({ kind, outcome, location, date }) {
  const diagnosis = outcome?.term && `${outcome.term} (${outcome.class})`;
  return joined(capital(kind), diagnosis, location, day(date));
}

/**
 * Returns the report's words, and the evidence for or against their link.
 * @param {Link} link
 * @returns {HTMLElement[]}
 */
export function createLinkContent(link) {
  const reviewer = link.reviewer && `Reviewer: ${link.reviewer}.`;
  return [
    h("strong", formatLinkTitle(link)),
    h("blockquote", link.text),
    h("small.quiet", [...link.evidence, reviewer].join(" ")),
  ];
}
