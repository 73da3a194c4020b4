// Sent answers whose cards show a label that has since been corrected, and replacing them.

import { api } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { h, row, table } from "../lib/dom.js";
import { notify } from "../lib/notices.js";
import { studyPath } from "../lib/route.js";
import { createTimeElement } from "../lib/times.js";
import { count, sentence } from "../lib/words.js";

/** @import { Delivery } from "../lib/types.js" */

/**
 * @param {string} studyUid Of the study whose label was corrected.
 * @returns {Promise<Delivery[]>}
 */
export const fetchOutdatedAnswers = (studyUid) => api.get(`studies/${encodeURIComponent(studyUid)}/outdated-answers`);

/** @param {Delivery[]} deliveries */
export const describeOutdatedAnswers = ({ length }) =>
  `${count(length, "sent answer")} ${length === 1 ? "shows" : "show"} a former label`;

/**
 * Opens a dialog that lists the answers. One that cannot be replaced does not stop the others.
 * @param {Delivery[]} deliveries
 * @param {() => unknown} onReplaced
 */
export function offerReplacement(deliveries, onReplaced) {
  const stateCells = new Map(deliveries.map(({ id }) => [id, h("span")]));
  const remainingIds = new Set(stateCells.keys());
  const rows = deliveries.map(({ id, peer, sent, study }) => {
    const link = h("a", { href: `#${studyPath(study)}`, target: "_blank", title: study }, "Open");
    return row(id, peer, sent && createTimeElement(sent), link, stateCells.get(id));
  });
  const content = [
    h("p", "Each replacement has the same hits with their current labels, and is marked as replacing the old answer, which stays in the PACS."),
    h("div.dialog-table", table("Outdated answers", ["No.", "To", "Sent", "Study", ""], rows)),
  ];
  formDialog(describeOutdatedAnswers(deliveries), content, deliveries.length > 1 ? "Replace all" : "Replace", async () => {
    for (const id of remainingIds) {
      try {
        await api.post(`admin/outbox/${id}/replace`);
        remainingIds.delete(id);
        Object.assign(stateCells.get(id), { className: "", textContent: "Queued" });
      } catch (error) {
        Object.assign(stateCells.get(id), { className: "error", textContent: sentence(/** @type {Error} */ (error).message) });
      }
    }
    onReplaced();
    if (remainingIds.size) throw new Error(`${count(remainingIds.size, "answer")} could not be replaced`);
    notify(`Queued ${count(deliveries.length, "replacement")}. The outbox under Administration shows when each arrives.`);
  });
}
