// Keeps a hit's patient out of OHIF until the reader reveals it. The node masks the hit's DICOM
// headers, so no part of OHIF can show what it has not received.

import { h } from "../console/lib/dom.js";
import { day, joined, patientName, sexAndAge } from "../console/lib/words.js";

/** @import { Hit, Label, Study } from "../console/lib/types.js" */

// What a report copies from its images, of the attributes that the node masks.
const RESTORED_KEYWORDS = [
  ...["PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate"],
  ...["AccessionNumber", "StudyID", "StudyDate", "StudyTime", "StudyDescription"],
  "ReferringPhysicianName",
];
const HEADER_REQUEST = /\/dicom-web\/.*(studies|series|instances|metadata)$/;
const REVEAL_TITLE = "Show who this patient is. It is recorded in the audit log.";

export class HitIdentities {
  /** @type {Map<string, Promise<Study>>} */
  #requests = new Map();
  /** @type {Map<string, Study>} */
  #revealedStudies = new Map();
  /** @type {Set<string>} OHIF caches headers for as long as the page lives. */
  #maskedUids = new Set();
  #services;
  #postRequest;

  /**
   * @param {any} services OHIF's services, by name.
   * @param {(path: string, body: object) => Promise<any>} postRequest
   */
  constructor(services, postRequest) {
    this.#services = services;
    this.#postRequest = postRequest;
  }

  /**
   * Add `identify=false` to each QIDO-RS and metadata request about the hit in view.
   * @param {() => string | undefined} getHitUid
   */
  maskRequests(getHitUid) {
    const { open } = XMLHttpRequest.prototype;
    /** @param {string | URL} address */
    const maskUrl = (address) => {
      const url = new URL(address, location.href);
      const hitUid = getHitUid();
      if (hitUid) this.#maskedUids.add(hitUid);
      const parts = [...url.pathname.split("/"), ...url.searchParams.values()];
      const isMasked = parts.some((part) => this.#maskedUids.has(part));
      if (!isMasked || !HEADER_REQUEST.test(url.pathname)) return address;
      url.searchParams.set("identify", "false");
      return url;
    };
    /** @type {(this: XMLHttpRequest, method: string, url: string | URL, ...rest: any[]) => void} */
    XMLHttpRequest.prototype.open = function (method, url, ...rest) {
      Reflect.apply(open, this, [method, maskUrl(url), ...rest]);
    };
  }

  /** @param {string} studyUid */
  isMasked(studyUid) {
    return this.#maskedUids.has(studyUid);
  }

  /** Put the revealed patients back into the headers of the series in view. */
  restoreHeaders() {
    for (const { instances = [] } of this.#services.displaySetService.getActiveDisplaySets()) {
      for (const instance of instances) {
        const study = this.#revealedStudies.get(instance.StudyInstanceUID);
        if (!study || !this.isMasked(instance.StudyInstanceUID)) continue;
        for (const key of RESTORED_KEYWORDS) instance[key] = study.attributes[key] ?? "";
      }
    }
  }

  /**
   * Throw if an object would be stored with a masked patient, which would dispute its study.
   * @param {Record<string, string>} dataset
   */
  checkStorable({ StudyInstanceUID }) {
    if (this.isMasked(StudyInstanceUID) && !this.#revealedStudies.has(StudyInstanceUID)) {
      throw new Error(
        "Not saved: this is the hit's study. Press Reveal under Similar cases first.",
      );
    }
  }

  /**
   * Return the whole label of a revealed hit, and otherwise the redacted one.
   * @param {Hit} hit
   * @returns {Label | null}
   */
  getLabel(hit) {
    const study = hit.label_redacted && this.#revealedStudies.get(hit.study);
    if (!study) return hit.label;
    const lesion = study.lesions.find(
      (c) => c.series === hit.series && `${c.box}` === `${hit.box}`,
    );
    return (hit.box ? lesion : study.petct)?.label ?? hit.label;
  }

  /**
   * Return the hit's case code, sex and age, with a Reveal button or else the revealed patient.
   * @param {Hit} hit
   * @param {() => void} onRevealed
   * @returns {HTMLElement}
   */
  createIdentityRow(hit, onRevealed) {
    const summary = h("span", joined(`Case ${hit.case_code}`, sexAndAge(hit)));
    const attributes = this.#revealedStudies.get(hit.study)?.attributes;
    if (attributes) {
      const name = h("b", joined(patientName(attributes), attributes.PatientID));
      const study = h("span", joined(day(attributes.StudyDate), attributes.AccessionNumber));
      return h("div.identity.revealed", { tabIndex: -1 }, summary, name, study);
    }
    const failure = h("span", { role: "alert" });
    const onclick = () =>
      this.#revealStudy(hit.study).then(onRevealed, (error) => {
        failure.textContent = error.message;
        row.append(failure);
      });
    const button = h("button.link", { title: REVEAL_TITLE, onclick }, "Reveal");
    const row = h("div.identity", summary, button);
    return row;
  }

  /**
   * A double click makes one request, and so one audit line.
   * @param {string} studyUid
   */
  async #revealStudy(studyUid) {
    const path = `studies/${encodeURIComponent(studyUid)}/reveal`;
    const request = this.#requests.get(studyUid) ?? this.#postRequest(path, {});
    this.#requests.set(studyUid, request);
    this.#revealedStudies.set(
      studyUid,
      await request.finally(() => this.#requests.delete(studyUid)),
    );
    this.restoreHeaders();
  }
}
