// Follows an uploaded opt-out file. Its patients are excluded at once; lifting needs confirmation.

import { request, url } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { fill, h } from "../lib/dom.js";
import { pin } from "../lib/notices.js";
import { count, sentence } from "../lib/words.js";

/**
 * @typedef {object} SyncResult
 * @property {number} patient_count
 * @property {number} added_count
 * @property {number} absent_count
 * @property {number} lifted_count
 * @property {string[]} warnings
 * @property {string[]} unread_sheets
 */

const MAX_WARNING_COUNT = 5;

/** @param {() => unknown} onChanged */
export function chooseOptOutFile(onChanged) {
  const input = h("input", { type: "file", accept: ".csv,.tsv,.txt,.xlsx" });
  input.onchange = () => syncFile(input.files[0], onChanged);
  input.click();
}

/**
 * @param {File} file
 * @param {number} liftCount
 * @returns {Promise<SyncResult>}
 */
async function postFile(file, liftCount) {
  const address = url("api/admin/exclusions/sync", { lift_count: liftCount });
  return (await request(address, { method: "POST", body: file })).json();
}

/**
 * @param {File} file
 * @param {() => unknown} onChanged
 */
async function syncFile(file, onChanged) {
  const notice = pin(h("p", `Reading ${file.name}…`));
  try {
    const result = await postFile(file, 0);
    fill(notice, describeResult(file.name, result));
    onChanged();
    if (!result.absent_count || result.unread_sheets.length) return;
    const absent = count(result.absent_count, "earlier opt-out");
    const question =
      `${file.name} holds ${count(result.patient_count, "patient")}, and lacks ${absent}. ` +
      "If lifted, those patients may be shown as hits again. Cancel keeps them excluded.";
    formDialog(`Lift ${absent}?`, h("p", question), "Lift", async () => {
      const confirmed = await postFile(file, result.absent_count);
      fill(notice, describeResult(file.name, { ...confirmed, added_count: result.added_count + confirmed.added_count }));
      onChanged();
      if (confirmed.absent_count) throw new Error("the list has changed meanwhile, so nothing was lifted: sync again");
    });
  } catch (error) {
    fill(notice, h("p.error", sentence(`nothing was taken from ${file.name}: ${/** @type {Error} */ (error).message}`)));
  }
}

/**
 * @param {string} fileName
 * @param {SyncResult} result
 */
function describeResult(fileName, { patient_count, added_count, absent_count, lifted_count, warnings, unread_sheets }) {
  const hiddenCount = warnings.length - MAX_WARNING_COUNT;
  return [
    h("p", `${fileName} holds ${count(patient_count, "patient")}: ${added_count} added, ${lifted_count} lifted.`),
    absent_count > 0 && h("p.quiet", `Not in the file, and still excluded: ${count(absent_count, "earlier opt-out")}.`),
    unread_sheets.map((text) => h("p.error", `${text} Opt-outs may be missing, so none was lifted.`)),
    warnings.slice(0, MAX_WARNING_COUNT).map((text) => h("p.warning", sentence(text))),
    hiddenCount > 0 && h("p.warning", `${count(hiddenCount, "more row")} like these.`),
  ];
}
