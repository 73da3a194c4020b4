// A track as a list: its lesion in each study, and what the patient's other studies show.

import { session } from "../lib/api.js";
import { button, h } from "../lib/dom.js";
import { capital } from "../lib/words.js";
import { createGrowthCurve } from "./growth-curve.js";

/**
 * @import { Lesion, Location, OtherStudy, Track, TrackPoint } from "./types.js"
 *
 * @typedef {object} Scan What can be opened beside the current study.
 * @property {string} key Names it in the page's address.
 * @property {string} study
 * @property {string} date
 * @property {Location | Lesion} location
 * @property {string} note
 *
 * @typedef {object} TrackActions
 * @property {(key: string) => void} openScan
 * @property {(lesion: Lesion, date: string) => void} splitLesion
 * @property {(lesion: Lesion, date: string) => void} joinLesion
 */

const AUTOMATIC_MATCH = "Automatic match, not reviewed";
const NO_DATE = "No date";

/** @type {(lesion: Lesion, date: string, note: string) => Scan} */
const createLesionScan = (lesion, date, note) => ({ key: `lesion-${lesion.id}`, study: lesion.study, date, location: lesion, note });

/** @param {TrackPoint} point */
const getPointScan = (point) => createLesionScan(point, point.date, point.automatic ? AUTOMATIC_MATCH : "");

/** @type {(study: OtherStudy) => Scan | null} */
function getSearchScan({ study, date, status_text, location, match }) {
  if (match) return createLesionScan(match, date ?? NO_DATE, capital(status_text));
  return location && { key: `scan-${study}`, study, date: date ?? NO_DATE, location, note: capital(status_text) };
}

/** @param {OtherStudy} study */
const listOtherScans = ({ date, lesions }) => lesions.map((lesion) => createLesionScan(lesion, date ?? NO_DATE, "Not in the track"));

/**
 * @param {Track} track
 * @returns {Scan[]}
 */
export const listScans = ({ id, points, other_studies }) => [
  ...points.filter((point) => point.id !== id).map(getPointScan),
  ...other_studies.flatMap((study) => [getSearchScan(study) ?? [], listOtherScans(study)].flat()),
];

/**
 * @param {unknown[]} content
 * @param {Scan | null} scan
 * @param {TrackActions} actions
 * @param {unknown[]} corrections Buttons, which only an administrator gets.
 */
function createRow(content, scan, actions, corrections = []) {
  const title = "Open it beside this study";
  const opener = scan ? button(content, () => actions.openScan(scan.key), { className: "scan", title, value: scan.key }) : h("div.scan", content);
  return h("div.track-row", opener, session.isAdministrator && corrections);
}

/** @type {(point: TrackPoint, track: Track, actions: TrackActions) => HTMLElement} */
function createPointRow(point, { id, points }, actions) {
  const isCurrent = point.id === id;
  const content = [
    h("span", h("b", point.date), ` ${point.measure}`),
    isCurrent ? h("small.quiet", "This study") : point.change_text && h("small.quiet", capital(point.change_text)),
    point.automatic && h("small.warning", AUTOMATIC_MATCH),
  ];
  return createRow(content, isCurrent ? null : getPointScan(point), actions, [
    point.automatic && button("Confirm", () => actions.joinLesion(point, point.date), { title: "It is the same lesion" }),
    points.length > 1 && button("Split", () => actions.splitLesion(point, point.date), { title: "It is another lesion than the others" }),
  ]);
}

/** @type {(study: OtherStudy, actions: TrackActions) => unknown[]} */
function createStudyRows(study, actions) {
  const { match, lesions } = study;
  const date = study.date ?? NO_DATE;
  /** @param {Lesion} lesion */
  const createJoinButton = (lesion) => button("Join", () => actions.joinLesion(lesion, date), { title: "It is the same lesion" });
  const status = capital(study.status_text);
  const content = [h("span", h("b", date), ` ${match?.measure ?? status}`), match && h("small.warning", status)];
  const otherRows = listOtherScans(study).map((scan, index) =>
    createRow([lesions[index].measure], scan, actions, [createJoinButton(lesions[index])]),
  );
  return [
    createRow(content, getSearchScan(study), actions, [match && createJoinButton(match)]),
    lesions.length > 0 && h("details", h("summary", `Other lesions of that study (${lesions.length})`), otherRows),
  ];
}

/**
 * Returns the change since the prior, the curve and the studies, newest first.
 * @param {Track} track
 * @param {TrackActions} actions
 */
export function createTrackContent(track, actions) {
  const { prior, points, other_studies, pending } = track;
  const items = [
    ...points.map((point) => ({ date: point.date, rows: createPointRow(point, track, actions) })),
    ...other_studies.map((study) => ({ date: study.date ?? "", rows: createStudyRows(study, actions) })),
  ].sort((first, second) => second.date.localeCompare(first.date));
  return [
    prior && h("p", h("b", capital(prior.change_text)), h("span.quiet", ` since ${prior.date}`)),
    createGrowthCurve(track),
    h("ol", { ariaLabel: "Studies" }, items.map(({ rows }) => h("li", rows))),
    pending && h("p.quiet", { role: "status" }, "Searching the patient's other studies…"),
  ];
}
