// The summary of an upload: how many files had each outcome, and which were not added.

import { h } from "../lib/dom.js";
import { studyPath } from "../lib/route.js";
import { count } from "../lib/words.js";

/** @import { FileResult, Outcome } from "../lib/upload-file.js" */

/** @type {[Outcome, string, (files: string) => string][]} Outcome, CSS selector, text. */
const LINES = [
  ["corrected", "", (files) => `Corrected ${files}: the stored copy is replaced.`],
  ["repeated", "", (files) => `Already stored: ${files}.`],
  ["conflicting", ".warning", (files) => `In conflict with what is stored: ${files}. See Administration.`],
  ["undecided", ".warning", (files) => `Still being compared with what is stored: ${files}.`],
  ["excluded", ".warning", (files) => `Excluded ${files}: the patient or study is never stored.`],
  ["skipped", ".quiet", (files) => `Passed over ${files}: not a DICOM object.`],
  ["failed", ".error", (files) => `Refused ${files}:`],
];

/** @param {FileResult[]} results */
const listStudyUids = (results) => [...new Set(results.map(({ study }) => study).filter(Boolean))];

/**
 * @param {FileResult[]} results
 * @returns {HTMLElement}
 */
export function createUploadSummary(results) {
  const byOutcome = Map.groupBy(results, ({ outcome }) => outcome);
  const added = byOutcome.get("new") ?? [];
  const studyUids = listStudyUids(results.filter(({ outcome }) => outcome !== "conflicting"));
  const headline = added.length
    ? `Added ${count(added.length, "file")} to ${count(listStudyUids(added).length, "study", "studies")}. `
    : "No new file. ";
  const link = studyUids.length === 1 && h("a", { href: `#${studyPath(studyUids[0])}` }, "Open");
  const lines = LINES.map(([outcome, selector, formatText]) => {
    const files = byOutcome.get(outcome);
    if (!files) return null;
    const text = formatText(count(files.length, "file"));
    if (outcome === "repeated") return h("p", text);
    const items = files.toSorted((a, b) => a.name.localeCompare(b.name)).map(({ name, detail }) =>
      h("li", h("b", name), outcome !== "skipped" && detail && `: ${detail}`),
    );
    const list = h("ul");
    for (const item of items) list.append(item); // too many to spread into one call
    return h("details", { open: outcome === "failed" }, h(`summary${selector}`, text), list);
  });
  return h("div.upload-summary", h("p", headline, link), lines);
}
