// The query lesion's measurements, with a button that copies them as a sentence.

import { api } from "../lib/api.js";
import { button, h } from "../lib/dom.js";
import { complain, notify, pin } from "../lib/notices.js";
import { capital, joined } from "../lib/words.js";

/**
 * @typedef {object} Outline The JSON of `…/outline`. Points are in patient mm (LPS).
 * @property {number[][][]} contours
 * @property {number[][][]} mark_lines
 * @property {string} sentence
 *
 * @typedef {object} MeasuredCase
 * @property {number[] | null} box
 * @property {object | null} measurements
 * @property {string} measurement_note
 * @property {string[]} fact_lines
 */

/**
 * Resolves to null for a PET-CT, or if the request fails: the box is then drawn instead.
 * @param {string} path Of an answer, a hit or a stored case.
 * @param {{ box: number[] | null }} measuredCase
 * @param {AbortSignal} signal
 * @returns {Promise<Outline | null>}
 */
export const fetchOutline = async (path, { box }, signal) =>
  box && api.get(`${path}/outline`, {}, signal).catch(() => null);

/** @param {Promise<Outline | null>} outline */
async function copySentence(outline) {
  const sentence = (await outline)?.sentence;
  if (!sentence) throw new Error("the measurements could not be loaded: ask again");
  try {
    await navigator.clipboard.writeText(sentence);
    notify(`Copied: ${sentence}`);
  } catch {
    getSelection()?.selectAllChildren(pin(sentence)); // a page without TLS has no clipboard
  }
}

/**
 * @param {MeasuredCase} query
 * @param {Promise<Outline | null>} outline
 * @returns {HTMLElement | null}
 */
export function createMeasurements({ box, measurements, measurement_note, fact_lines }, outline) {
  if (!box) return null;
  const title = "Copy the measurements as a sentence";
  return h(
    "section.measurements",
    { ariaLabel: "Measurements" },
    h(
      "div",
      fact_lines.map((text) => h("p", capital(text))),
      h(measurements ? "p.quiet" : "p.warning", measurement_note),
    ),
    measurements && button("Copy", () => copySentence(outline).catch(complain), { title }),
  );
}

/** @param {{ measure: string, site_text: string, box: number[] | null }} hit */
export const formatSizeAndSite = ({ measure, site_text, box }) =>
  joined(measure, box && capital(site_text || "site unknown"));
