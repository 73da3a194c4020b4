// The exclusion list. It is loaded on request and not polled, since listing it reads every study.

import { api, latestOnly } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { button, field, h, row, select } from "../lib/dom.js";
import { notify } from "../lib/notices.js";
import { setKey } from "../lib/patch.js";
import { studyPath } from "../lib/route.js";
import { createTimeElement, formatTime } from "../lib/times.js";
import { capital, count, sentence } from "../lib/words.js";
import { chooseOptOutFile } from "./opt-outs.js";
import { createConfirmingButton, createSection } from "./widgets.js";

/**
 * @typedef {object} Exclusion
 * @property {string} id
 * @property {string} scope
 * @property {string} level
 * @property {string} origin
 * @property {string} added
 * @property {string[]} studies
 */

const PAGE_SIZE = 100;
const HEADINGS = ["Entry", "Of a", "Level", "Origin", "Added", "Stored studies", ""];
/** @type {Record<string, string>} */
const LEVELS = { "never-hit": "Never a hit", "never-stored": "Never stored" };
/** @type {Record<string, string>} */
const ORIGINS = { manual: "Added by hand", forget: "Forgotten", sync: "Opt-out file", confidentiality: "Confidentiality code" };

/**
 * @param {AbortSignal} signal
 * @returns {HTMLElement}
 */
export function createExclusionsSection(signal) {
  const renewSignal = latestOnly(signal);
  const section = createSection(
    "Exclusion list",
    HEADINGS,
    button("Exclude…", () => openAddDialog(loadEntries)),
    button("Remove by ID…", () => openRemoveDialog(loadEntries)),
    button("Sync opt-outs…", () => chooseOptOutFile(loadEntries)),
  );
  let limit = PAGE_SIZE;

  async function loadEntries() {
    const requestSignal = renewSignal();
    const refreshButton = button("Refresh", loadEntries);
    try {
      /** @type {{ exclusions: Exclusion[], total: number }} */
      const { exclusions, total } = await api.get("admin/exclusions", { limit }, requestSignal);
      const footer = h(
        "p.quiet.section-footer",
        `${count(total, "entry", "entries")} at ${formatTime(Date.now())}. The list holds hashes, and so shows no name or ID.`,
        refreshButton,
        total > limit && button("Show more", () => ((limit += PAGE_SIZE), loadEntries())),
      );
      section.showRows(exclusions.map((entry) => createEntryRow(entry, loadEntries)), "Nobody is excluded.", footer);
    } catch (error) {
      if (requestSignal.aborted) return;
      const cause = sentence(/** @type {Error} */ (error).message);
      section.showRows([], `The list could not be loaded. ${cause}`, h("p.section-footer", refreshButton));
    }
  }

  section.showRows([], "Loading…");
  loadEntries();
  return section.element;
}

/**
 * @param {Exclusion} entry
 * @param {() => unknown} onChanged
 */
function createEntryRow({ id, scope, level, origin, added, studies }, onChanged) {
  const links = studies.map((uid, index) => [index > 0 && ", ", h("a", { href: `#${studyPath(uid)}`, title: uid }, `Study ${index + 1}`)]);
  const removeButton = createConfirmingButton(
    "Remove",
    `Remove entry ${id}?`,
    `This ${scope} may then be stored, shown as a hit and used for training, unless another entry covers them.`,
    () => api.post("admin/exclusions/remove", { entries: [id] }).then(onChanged),
  );
  const cells = [h("code", id), capital(scope), LEVELS[level], ORIGINS[origin], createTimeElement(added)];
  return setKey(row(...cells, studies.length ? links : h("span.quiet", "None"), h("span.row-actions", removeButton)), id);
}

/** Returns the fields that name a patient or a study, and a function that reads them. */
function createSubjectFields() {
  const name = h("input", { required: true, maxLength: 500, autocomplete: "off", autofocus: true });
  const issuer = h("input", { maxLength: 500, autocomplete: "off" });
  const issuerField = field("Issuer, if patients share an ID", issuer);
  const kinds = [["patient", "Patient ID"], ["study", "Study: accession number, case code or UID"]];
  const kind = select(kinds, { onchange: () => (issuerField.hidden = kind.value !== "patient") });
  return {
    fields: [field("Identified by", kind), field("Identifier", name), issuerField],
    getSubject: () => (kind.value === "patient" ? { patient_ids: [name.value], issuer: issuer.value } : { studies: [name.value] }),
  };
}

/** @param {() => unknown} onChanged */
function openAddDialog(onChanged) {
  const { fields, getSubject } = createSubjectFields();
  const level = select(Object.entries(LEVELS));
  const note = h("p.quiet", "Neither level erases what is already stored: ", h("code", "dicomnode forget"), " does.");
  formDialog("Exclude a patient or study", [fields, field("Level", level), note], "Exclude", async () => {
    const [{ studies }] = await api.post("admin/exclusions", { ...getSubject(), level: level.value });
    const coverage = studies.length ? count(studies.length, "stored study", "stored studies") : "no stored study";
    notify(`Excluded. The entry covers ${coverage}.`);
    onChanged();
  });
}

/** @param {() => unknown} onChanged */
function openRemoveDialog(onChanged) {
  const { fields, getSubject } = createSubjectFields();
  const note = h("p.quiet", "Every entry for them is removed, whatever its origin.");
  formDialog("Remove from the exclusion list", [fields, note], "Remove", async () => {
    const removed = await api.post("admin/exclusions/remove", getSubject());
    notify(`Removed ${count(removed.length, "entry", "entries")}.`);
    onChanged();
  });
}
