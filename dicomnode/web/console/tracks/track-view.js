// The track of the stored lesion that is asked about, and one of its scans beside this study.

import { api, later, latestOnly } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { button, fill, h } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { joined, sentence } from "../lib/words.js";
import { fetchOutline } from "../reading/measurements.js";
import { Stack } from "../viewer/stack.js";
import { createPriorComparison } from "./drawn-prior.js";
import { createTrackContent, listScans } from "./track-list.js";

/**
 * @import { Scan } from "./track-list.js"
 * @import { Lesion, Track } from "./types.js"
 */

const POLL_INTERVAL_MS = 2000;
const VIEWPORT_NAME = "Other scan";

export class TrackView {
  /** @type {HTMLElement} */
  element = h("section.track", { hidden: true, ariaLabel: "Track" });
  /** @type {any} `Reading` has no types. */
  #reading;
  /** @type {Promise<Track | null>} */
  #track = Promise.resolve(null);
  #scanKey = "";
  #renewTrackSignal;
  #renewScanSignal;
  #hitViewportName;

  /**
   * @param {any} reading
   * @param {AbortSignal} signal
   */
  constructor(reading, signal) {
    this.#reading = reading;
    this.#renewTrackSignal = latestOnly(signal);
    this.#renewScanSignal = latestOnly(signal);
    this.#hitViewportName = reading.stage.hit.canvas.ariaLabel;
  }

  /**
   * Shows the track of a stored lesion, or nothing for any other query. Closes the open scan.
   * @param {{ id: number, box: number[] | null } | null} [storedCase]
   */
  showTrack(storedCase) {
    const signal = this.#renewTrackSignal();
    this.#closeScan();
    this.element.hidden = true;
    this.#track = storedCase?.box ? this.#loadTrack(storedCase.id, signal) : Promise.resolve(null);
  }

  /**
   * Looks for a drawn mark in the patient's earlier CTs, and shows what is found.
   * @param {object} parameters Those of the search that gave the hits.
   * @param {AbortSignal} signal
   * @returns {Promise<any>} The answer, or null if the search failed.
   */
  async searchPrior(parameters, signal) {
    fill(this.element, h("p.quiet", { role: "status" }, "Searching the patient's earlier CTs…"));
    this.element.hidden = false;
    try {
      const answer = await api.get("similar", { ...parameters, prior: true }, signal);
      signal.throwIfAborted();
      fill(this.element, answer.prior ? createPriorComparison(answer) : h("p.quiet", "No sure match in the patient's earlier CTs"));
      return answer;
    } catch (error) {
      if (!signal.aborted) fill(this.element, h("p.error", sentence(`the prior cannot be shown: ${/** @type {Error} */ (error).message}`)));
      return null;
    }
  }

  /**
   * Shows the scan that `key` names beside this study. Any other key closes the open scan.
   * @param {string | undefined} key
   * @param {() => void} onSettled Called once the viewports show what `key` names.
   */
  async showScan(key, onSettled) {
    if (key && key === this.#scanKey) return onSettled();
    if (!key) return this.#closeScan(), onSettled();
    const signal = this.#renewScanSignal();
    this.#scanKey = key;
    try {
      const track = await this.#track;
      const scan = track && listScans(track).find((candidate) => candidate.key === key);
      signal.throwIfAborted();
      if (scan) await this.#compareScan(scan, signal);
      else this.#closeScan();
    } catch (error) {
      if (signal.aborted) return;
      complain(error);
      this.#reading.closeHit();
    }
    onSettled();
  }

  /** @param {string} key */
  openScan = (key) => this.#reading.open({ study: key });

  /** @type {(lesion: Lesion, date: string) => void} */
  splitLesion = (lesion, date) => {
    const text = `The lesion of ${date} (${lesion.measure}) is another lesion than the rest of this track.`;
    this.#confirmCorrection("Split the track", text, "Split", () => api.post(`cases/${lesion.id}/split`));
  };

  /** @type {(lesion: Lesion, date: string) => void} */
  joinLesion = (lesion, date) => {
    const text = `The lesion of ${date} (${lesion.measure}) is the same lesion as this study's.`;
    const path = `cases/${this.#reading.asked.id}/join`;
    this.#confirmCorrection("Join the lesions", text, "Join", () => api.post(path, { case: lesion.id }));
  };

  /** @type {(title: string, text: string, verb: string, request: () => Promise<unknown>) => void} */
  #confirmCorrection = (title, text, verb, request) =>
    formDialog(title, h("p", text), verb, () => request().then(() => this.#reading.askAgain()));

  /**
   * Polls while studies are being searched, and asks again if that changes the answer's prior.
   * @param {number} caseId
   * @param {AbortSignal} signal
   * @param {Track} [previous]
   * @returns {Promise<Track | null>}
   */
  async #loadTrack(caseId, signal, previous) {
    try {
      /** @type {Track} */
      const track = await api.get(`cases/${caseId}/track`, {}, signal);
      signal.throwIfAborted();
      if (track.pending) later(POLL_INTERVAL_MS, signal, () => (this.#track = this.#loadTrack(caseId, signal, track)));
      if (JSON.stringify(track) === JSON.stringify(previous)) return track;
      if (previous && track.prior?.text !== this.#reading.answer.prior?.text) this.#reading.askAgain();
      fill(this.element, createTrackContent(track, this));
      this.element.hidden = track.points.every(({ id }) => id === caseId) && !track.other_studies.length;
      this.#markOpenScan();
      return track;
    } catch (error) {
      if (signal.aborted) return null;
      fill(this.element, h("p.error", sentence(`the track cannot be shown: ${/** @type {Error} */ (error).message}`)));
      this.element.hidden = false;
      return null;
    }
  }

  /**
   * Where no lesion was found, the scan is centred on where it would be.
   * @param {Scan} scan
   * @param {AbortSignal} signal
   */
  async #compareScan({ study: studyUid, date, location, note }, signal) {
    const { answer, stacks, stage } = this.#reading;
    const lesion = "id" in location ? location : null;
    const [study, outline] = await Promise.all([api.study(studyUid, signal), lesion && fetchOutline(`cases/${lesion.id}`, lesion, signal)]);
    signal.throwIfAborted();
    /** @type {any[]} */
    const studyStacks = study.stacks.map((/** @type {object} */ geometry) => new Stack(geometry));
    const stack = studyStacks.find((candidate) => candidate.holds(location));
    if (!stack) throw new Error("that scan's images are no longer stored");
    const details = joined(lesion?.measure, study.attributes.StudyDescription);
    const heading = [
      h("span.whose.same-patient", "Same patient"),
      h("strong", date),
      h("span.details", { title: joined(note, details) }, note && h("span.warning", `${note} `), details),
      button("×", () => this.#reading.closeHit(), { ariaLabel: "Close the other scan", key: "Esc" }),
    ];
    const shown = lesion ?? { ...location, box: [...location.centre, ...location.centre] };
    const queryStack = stacks.find((/** @type {any} */ candidate) => candidate.holds(answer.query));
    stage.hit.canvas.ariaLabel = VIEWPORT_NAME;
    stage.hit.outline(lesion ? [{ ...lesion, confirmed: true, asked: true, outline }] : []);
    stage.compare({ stack: queryStack, found: answer.query }, { stack, found: shown }, heading);
    this.#markOpenScan();
    this.#reading.redraw();
  }

  #closeScan() {
    this.#renewScanSignal();
    if (!this.#scanKey) return;
    const { stage } = this.#reading;
    this.#scanKey = "";
    stage.closeHit();
    stage.hit.canvas.ariaLabel = this.#hitViewportName;
    this.#markOpenScan();
    this.#reading.redraw();
  }

  #markOpenScan() {
    for (const opener of this.element.querySelectorAll("button")) {
      if (opener.value) opener.ariaCurrent = `${opener.value === this.#scanKey}`;
    }
  }
}
