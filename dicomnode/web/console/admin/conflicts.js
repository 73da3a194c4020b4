// Conflicts, as the administration page and a study's page show them.

import { api } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/words.js";
import { createConfirmingButton } from "./widgets.js";

/**
 * @typedef {object} Conflict
 * @property {string} id
 * @property {string} study
 * @property {string} cause
 * @property {string} cause_text
 * @property {number} object_count
 * @property {string[]} senders
 * @property {string} stored_patient_id
 * @property {string[]} claimed_patient_ids
 */

/** @param {Conflict} conflict */
export function describeConflict(conflict) {
  const { object_count, senders, cause_text, stored_patient_id, claimed_patient_ids } = conflict;
  const dispute = claimed_patient_ids.length
    ? ` The study is stored under ${stored_patient_id}, and claimed for ${claimed_patient_ids.join(", ")}.` +
      " Until this is decided it is no hit, and its answers are held." +
      (claimed_patient_ids.length > 1 ? " Discard these objects, and have the right ones sent again." : "")
    : "";
  return `${count(object_count, "object")} from ${senders.join(", ")}: ${cause_text}.${dispute}`;
}

/**
 * @param {Conflict} conflict
 * @param {() => unknown} onResolved
 * @returns {HTMLElement}
 */
export function createConflictButtons(conflict, onResolved) {
  const objects = count(conflict.object_count, "object");
  const [patientId, ...rivalIds] = conflict.claimed_patient_ids;
  const isReport = conflict.cause === "report";
  const acceptance = [
    !isReport && "What arrived is stored, and whatever it contradicts is deleted.",
    patientId && `The whole study is filed under patient ID ${patientId}.`,
    "This cannot be undone.",
  ];
  const isExcluded = conflict.cause === "excluded";
  const outcome = isExcluded
    ? "It no longer counts as the excluded patient's, and may be a hit again."
    : "The report stays indexed.";
  const discarding =
    isReport || isExcluded
      ? `The study stays under patient ID ${conflict.stored_patient_id}. ${outcome}`
      : "What arrived is deleted, and what is stored stays. This cannot be undone.";
  const canAccept = !isExcluded && !rivalIds.length;
  /** @param {string} decision */
  const decide = (decision) => api.post(`admin/conflicts/${conflict.id}/${decision}`).then(onResolved);
  return h(
    "span.row-actions",
    canAccept &&
      createConfirmingButton("Accept", `Accept ${objects}?`, acceptance.filter(Boolean).join(" "), () => decide("accept")),
    createConfirmingButton("Discard", `Discard ${objects}?`, discarding, () => decide("discard")),
  );
}
