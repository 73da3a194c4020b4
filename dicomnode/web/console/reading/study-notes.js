// The lines above a study's images: its problems, its conflicts, and answers that it has outdated.

import { createConflictButtons, describeConflict } from "../admin/conflicts.js";
import { api, session } from "../lib/api.js";
import { button, h } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { sentence } from "../lib/words.js";
import { describeOutdatedAnswers, offerReplacement } from "./outdated-answers.js";

/** @import { Conflict } from "../admin/conflicts.js" */
/** @import { Delivery } from "../lib/types.js" */

/** Makes the study's page load the study again. */
const reloadStudy = () => dispatchEvent(new Event("stored"));

/**
 * @param {Conflict[]} conflicts
 * @returns {HTMLElement[]}
 */
export const createConflictNotes = (conflicts) =>
  conflicts.map((conflict) =>
    h(
      "p.caution.with-actions",
      h("span", h("b", "Conflict. "), describeConflict(conflict), !session.isAdministrator && " An administrator can resolve it."),
      session.isAdministrator && createConflictButtons(conflict, reloadStudy),
    ),
  );

/**
 * @param {{ study: string, dismissed_marks: { id: string, reason: string }[] }} study
 * @returns {HTMLElement[]}
 */
export const createDismissedMarkNotes = ({ study, dismissed_marks }) =>
  dismissed_marks.map(({ id, reason }) => {
    const overrule = () => api.post(`studies/${encodeURIComponent(study)}/overrule`, { mark: id }).then(reloadStudy, complain);
    return h(
      "p.caution.with-actions",
      h("span", sentence(`a mark is not searched, as ${reason}`)),
      session.isAdministrator && button("It is a lesion", overrule),
    );
  });

/**
 * @param {Delivery[]} deliveries
 * @param {() => unknown} onReplaced
 * @returns {HTMLElement | false}
 */
export const createOutdatedNote = (deliveries, onReplaced) =>
  deliveries.length > 0 &&
  h(
    "p.caution.with-actions",
    h("span", sentence(`${describeOutdatedAnswers(deliveries)} of this study`)),
    button("Review", () => offerReplacement(deliveries, onReplaced)),
  );
