// The images of a mention or specimen under review, with the lesions that it may describe.

import { api } from "../lib/api.js";
import { fill, h, select } from "../lib/dom.js";
import { day, joined, patientName } from "../lib/words.js";
import { markByKeyboard } from "../reading/marking.js";
import { Stage } from "../reading/stage.js";
import { toolbar } from "../reading/toolbar.js";
import { Look } from "../viewer/look.js";
import { Stack } from "../viewer/stack.js";

/**
 * @import { Case } from "../lib/types.js"
 * @import { Decision, Link } from "./links.js"
 *
 * @typedef {Case & { id: number, site: string, confirmed: boolean, fits: boolean }} ReviewCase
 *
 * @typedef {object} ReviewFields
 * @property {Record<string, string>} attributes
 * @property {string} report_text
 * @property {{ study: string, attributes: Record<string, string> }[]} studies
 * @property {{ study: string, series: string, phase: number, index: number } | null} cited
 * @property {ReviewCase[]} cases
 *
 * @typedef {Link & ReviewFields} ReviewDetail
 * @typedef {{ shape: string, from: number[], to: number[] }} Draft
 */

const DOUBLE_CLICK_MS = 500;

export class ReviewViewer {
  /** @type {any} The viewer's classes have no types. */
  #stage;
  #toolbar;
  /** @type {ReviewDetail | null} */
  #detail = null;

  /**
   * @param {object} palette The response of `/api/display`.
   * @param {(decision: Decision) => void} onDecision
   * @param {AbortSignal} signal
   */
  constructor(palette, onDecision, signal) {
    let lastMarkMs = -Infinity;
    /** @param {Draft} draft */
    const onMarked = (draft) => {
      // The second half of a double click would otherwise mark the next finding's image.
      if (performance.now() - lastMarkMs > DOUBLE_CLICK_MS) onDecision(this.#createDecision(draft));
      lastMarkMs = performance.now();
    };
    this.#stage = new Stage(new Look(palette), signal, onMarked);
    this.#toolbar = toolbar(this.#stage, signal);
    markByKeyboard(this.#stage.query, onMarked, signal);
    /** @type {HTMLElement} */
    this.element = h("div.reading", this.#toolbar.element, this.#stage.element);
  }

  /**
   * Shows `target` or else the cited image, or else the first lesion that fits.
   * @param {ReviewDetail} detail
   * @param {AbortSignal} signal
   * @param {ReviewCase | { study: string }} [target]
   */
  async showDetail(detail, signal, target) {
    /** @type {any} */
    const location = target ?? detail.cited ?? detail.cases.find((lesion) => lesion.fits) ?? detail.studies[0];
    const study = await api.study(location.study, signal);
    /** @type {any[]} */
    const stacks = study.stacks.map((/** @type {object} */ geometry) => new Stack(geometry));
    const stack = stacks.find((candidate) => candidate.holds(location)) ?? stacks[0];
    if (!stack) throw new Error("the study holds no CT that can be shown");
    const { query: viewport, look, queryHeading } = this.#stage;
    this.#detail = detail;
    viewport.show(stack, location.centre ? stack.nearest(stack.depth(location.centre)) : location.index);
    viewport.outline(detail.cases.map((lesion) => ({ ...lesion, asked: lesion.fits })));
    this.#toolbar.list(stacks);
    look.suit({ box: true, site: detail.site });
    const options = detail.studies.map(({ study: uid, attributes }) => [
      uid,
      joined(day(attributes.StudyDate), attributes.StudyDescription, attributes.AccessionNumber),
    ]);
    const onchange = () => this.showDetail(detail, signal, { study: studyMenu.value });
    /** @type {HTMLSelectElement} */
    const studyMenu = select(options, { ariaLabel: "Study", value: study.study, onchange });
    const { PatientID, IssuerOfPatientID, PatientBirthDate, PatientSex } = study.attributes;
    const patient = joined(PatientID, IssuerOfPatientID, day(PatientBirthDate), PatientSex);
    fill(queryHeading, h("strong", patientName(study.attributes)), h("span.details", patient), studyMenu);
  }

  /**
   * A click inside an outlined lesion selects it. Any other mark makes a new lesion.
   * @param {Draft} draft
   * @returns {Decision}
   */
  #createDecision({ shape, from, to }) {
    const viewport = this.#stage.query;
    const { stack, shown: index } = viewport;
    const isClick = from.every((mm, axis) => mm === to[axis]);
    const clicked = this.#detail?.cases.findLast((lesion) => {
      const section = isClick && stack.holds(lesion) && stack.section(lesion.box, index);
      return section && from.every((mm, axis) => section[0][axis] <= mm && mm <= section[1][axis]);
    });
    if (clicked) return { action: "link", case: clicked.id };
    const corners = shape === "box" ? [from, [to[0], from[1]], to, [from[0], to[1]]] : [from, to];
    const points = (isClick ? [from] : corners).map((point) => viewport.pixelAt(point));
    const { series, phase, images } = stack;
    return { action: "link", mark: { series, phase, index, image: images[index], points } };
  }
}
