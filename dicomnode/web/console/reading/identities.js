// The identities of hits. The node sends one only on request, and audits each request.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { complain } from "../lib/notices.js";

/** @import { Hit, Label, Study } from "../lib/types.js" */

/** Dispatches "change" after each reveal. It lives in memory, so a reload hides every hit again. */
export class Identities extends EventTarget {
  /** @type {Map<string, Study>} */
  #studies = new Map();
  /** @type {Set<string>} */
  #pendingUids = new Set();

  /** @param {string} studyUid */
  getStudy(studyUid) {
    return this.#studies.get(studyUid);
  }

  /**
   * Returns the whole label of a revealed hit, and otherwise the redacted one.
   * @param {Hit} hit
   * @returns {Label | null}
   */
  getLabel(hit) {
    const study = hit.label_redacted && this.getStudy(hit.study);
    if (!study) return hit.label;
    /** @param {import("../lib/types.js").Case} lesion */
    const isHit = (lesion) => lesion.series === hit.series && `${lesion.box}` === `${hit.box}`;
    return (hit.box ? study.lesions.find(isHit) : study.petct)?.label ?? hit.label;
  }

  /** @param {string} studyUid */
  async revealStudy(studyUid) {
    if (this.#studies.has(studyUid) || this.#pendingUids.has(studyUid)) return;
    this.#pendingUids.add(studyUid);
    try {
      this.#studies.set(studyUid, await api.post(`studies/${encodeURIComponent(studyUid)}/reveal`));
      this.dispatchEvent(new Event("change"));
    } catch (error) {
      complain(error);
    }
    this.#pendingUids.delete(studyUid);
  }

  /**
   * Reloads the labels of a study, if it is revealed.
   * @param {string} studyUid
   */
  async reloadStudy(studyUid) {
    if (this.#studies.has(studyUid)) this.#studies.set(studyUid, await api.study(studyUid));
  }

  /**
   * @param {Hit} hit
   * @returns {HTMLButtonElement}
   */
  createRevealButton(hit) {
    const title = "Show who this patient is. It is recorded in the audit log. (R)";
    const onclick = () => this.revealStudy(hit.study);
    return h("button.reveal", { type: "button", title, onclick }, "Reveal");
  }
}
