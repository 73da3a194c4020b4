// A hit's later scans, as a strip. They have intervals, and dates only once the hit is revealed.

import { h } from "../lib/dom.js";
import { day } from "../lib/words.js";

/**
 * @typedef {object} Scan
 * @property {string} measure
 * @property {{ long_axis_mm: number } | null} measurements
 *
 * @typedef {Scan & { later_scans: (Scan & { interval_days: number, interval_text: string })[] }} Hit
 */

const TILE_PX = 58;
const DAY_MS = 86_400_000;

/**
 * Returns null for a hit without later scans.
 * @param {string} path Of the hit, under `api/`.
 * @param {Hit} hit
 * @param {string} [studyDate] The hit's StudyDate, if its patient is revealed.
 * @returns {HTMLElement | null}
 */
export function createLaterScans(path, hit, studyDate) {
  if (!hit.later_scans.length) return null;
  const startMs = Date.parse(day(studyDate));
  const scans = [{ ...hit, interval_days: 0, interval_text: "Above" }, ...hit.later_scans];
  const tiles = scans.map(({ measure, measurements, interval_days, interval_text }, index) => {
    const src = `api/${path}/scans/${index}/picture?size=${Math.max(Math.round(TILE_PX * devicePixelRatio), 32)}`;
    const date = !Number.isNaN(startMs) && new Date(startMs + interval_days * DAY_MS).toISOString().slice(0, 10);
    return h(
      "figure",
      { title: measure },
      h("img", { loading: "lazy", width: TILE_PX, height: TILE_PX, alt: "", src, draggable: false }),
      h("figcaption", h("b", interval_text), measurements && h("span", `${Math.round(measurements.long_axis_mm)} mm`), date && h("time", date)),
    );
  });
  return h("div.later-scans", { role: "group", ariaLabel: "Later scans" }, tiles);
}
