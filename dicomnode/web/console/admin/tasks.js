// Rows for deferred work that has failed.

import { api } from "../lib/api.js";
import { button, h, row } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { setKey } from "../lib/patch.js";
import { createTimeElement } from "../lib/times.js";
import { count, joined, sentence } from "../lib/words.js";
import { createConfirmingButton, createUidCell } from "./widgets.js";

/**
 * @typedef {object} Task
 * @property {string} id
 * @property {string} kind
 * @property {string} state
 * @property {string} peer
 * @property {string} study
 * @property {number} failures
 * @property {string} error
 * @property {string | null} next_attempt
 */

export const TASK_HEADINGS = ["Task", "Last error", "Next attempt", "Study", ""];

/** @type {Record<string, [string, string]>} By kind: its name, and the effect of dropping it. */
const KINDS = {
  evaluate: ["Answer by the rules", "The rules do not answer this study."],
  fetch: ["Fetch marked images", "The images are not fetched, so their marks give no lesion."],
  deliver: ["Send an answer", "The answer is not sent."],
  commit: ["Report storage commitment", "The sender gets no report, and keeps its copy."],
  poll: ["Read the worklist", ""],
  prefetch: ["Fetch earlier studies", "The scheduled patient's earlier studies are not fetched."],
  "catch-up": ["Catch up after an outage", "Objects that were made during the outage may stay missing."],
  restore: ["Fetch evicted images", "The images are not fetched until they are next needed."],
  job: ["Index", "It stays unindexed until more of the study arrives."],
  decode: ["Decode an image", "The image stays unread."],
};

/** @param {Task} task */
function describeNextAttempt({ state, next_attempt }) {
  if (state === "pending") return h("span.warning", "Trying now…");
  if (next_attempt) return createTimeElement(next_attempt);
  return state === "expired" ? "On request only" : "After other work";
}

/**
 * @param {Task} task
 * @param {() => unknown} onChanged
 */
export function createTaskRow(task, onChanged) {
  const [name, dropEffect] = KINDS[task.kind] ?? [task.kind, "It is not attempted again."];
  const path = `admin/tasks/${task.id}`;
  const actions = h(
    "span.row-actions",
    button("Retry", () => api.post(`${path}/retry`).then(onChanged, complain)),
    dropEffect && createConfirmingButton("Drop", `Drop "${name}"?`, dropEffect, () => api.delete(path).then(onChanged)),
  );
  const failure = [h("p.error", sentence(task.error)), h("p.quiet", count(task.failures, "failed attempt"))];
  const cells = [joined(name, task.peer), failure, describeNextAttempt(task), createUidCell(task.study), actions];
  return setKey(row(...cells), task.id);
}
