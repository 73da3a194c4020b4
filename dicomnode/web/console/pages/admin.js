// The administrator's page. It keeps itself up to date.

import { createConflictButtons, describeConflict } from "../admin/conflicts.js";
import { createExclusionsSection } from "../admin/exclusions.js";
import { PeersSection } from "../admin/peers.js";
import { createTaskRow, TASK_HEADINGS } from "../admin/tasks.js";
import { createConfirmingButton, createOverflowNote, createSection, createUidCell } from "../admin/widgets.js";
import { api, later, latestOnly, session } from "../lib/api.js";
import { bar, button, h, loading, row, state } from "../lib/dom.js";
import { complain, notify } from "../lib/notices.js";
import { patchChildren, setKey } from "../lib/patch.js";
import { createTimeElement, formatTime } from "../lib/times.js";
import { bytes, capital, count, fromNow, joined, sentence } from "../lib/words.js";
import { offerReplacement } from "../reading/outdated-answers.js";

const REFRESH_MS = 2000;
const SLOW_RESPONSE_MS = 4000;
const TIMEOUT_MS = 60_000;
const TONES = { sent: ".good", queued: "", stuck: ".error", stopped: ".quiet", withheld: ".quiet", shadow: ".quiet" };

export function adminPage(signal) {
  if (!session.isAdministrator) return { element: state("Administration is for administrators", h("a", { href: "#/" }, "Show the studies")) };
  const next = latestOnly(signal);
  const outage = h("p.caution", { role: "alert", hidden: true });
  const health = h("p.health");
  const figures = h("div", loading("Loading…"));
  const peers = new PeersSection(signal, load);
  const sections = {
    problems: createSection("Problems", ["What is wrong", "UID", ""], button("Retry now", retry)),
    conflicts: createSection("Conflicts", ["What arrived", "Study", ""]),
    stuck: createSection("Stuck items", TASK_HEADINGS),
    peers,
    outbox: createSection("Outbox", ["No.", "State", "To", "Study", "Cards", "Queued", "By"]),
    queue: createSection("Queue", ["Job", "Of", "Due"]),
    exclusions: { element: createExclusionsSection(signal) },
    remarks: createSection("Remarks", ["How something was read, or why it was passed over", "UID"]),
  };
  let updatedMs = null;

  async function load() {
    const current = next();
    const timer = setTimeout(() => current.aborted || showOutage("the node does not answer"), SLOW_RESPONSE_MS);
    try {
      show(await api.get("admin", {}, AbortSignal.any([current, AbortSignal.timeout(TIMEOUT_MS)])));
    } catch (error) {
      if (current.aborted) return;
      showOutage(error.message);
    } finally {
      clearTimeout(timer);
    }
    later(REFRESH_MS, current, load);
  }

  function showOutage(cause) {
    const age = updatedMs ? ` What follows is from ${formatTime(updatedMs)}.` : "";
    Object.assign(outage, { hidden: false, textContent: sentence(`not up to date: ${cause}`) + age });
    patchChildren(health, [h("b.error", "State unknown")]);
    element.classList.add("stale");
    if (!sections.problems.element.querySelector("table")) sections.problems.showRows([], "Unknown.");
  }

  function show(node) {
    updatedMs = Date.now();
    outage.hidden = true;
    element.classList.remove("stale");
    const causes = node.health_causes;
    const verdict = causes.length ? h("b.error", "Degraded") : h("b.good", "Running");
    patchChildren(health, [verdict, h("span.quiet", " at ", createTimeElement(updatedMs))]);
    patchChildren(figures, [summary(node)]);
    peers.showPeers(node.peers);
    const texts = [
      causes.length > 0 && `the node is degraded: ${causes.join("; ")}`,
      node.conflict_count > 0 && `${count(node.conflict_count, "conflict")} to accept or discard: see Conflicts`,
      ...peers.listProblems(node.peers),
    ];
    const problems = [...texts.filter(Boolean).map((text) => ({ text, uid: "" })), ...node.problems];
    if (!problems.length && node.stuck_count) problems.push({ text: "some work has failed: see Stuck items", uid: "" });
    sections.problems.showRows(problems.map(problemRow), "Nothing needs attention.");
    sections.conflicts.element.hidden = !node.conflict_count;
    sections.conflicts.showRows(node.conflicts.map(conflictRow), "", createOverflowNote(node.conflicts.length, node.conflict_count));
    sections.stuck.element.hidden = !node.stuck.length;
    sections.stuck.showRows(node.stuck.map((task) => createTaskRow(task, load)), "", createOverflowNote(node.stuck.length, node.stuck_count));
    sections.outbox.showRows(node.outbox.map((delivery) => deliveryRow(delivery, load)), "No answer has been sent yet.");
    const failed = node.failed.map((job) => ({ ...job, failed: true }));
    sections.queue.showRows([...failed, ...node.queue].map(jobRow), "All that has come is indexed.");
    sections.remarks.showRows(node.remarks.map((note) => noteRow(note)), "There are none.");
  }

  function problemRow(note) {
    const consequence = "Every problem of this study is dismissed, and its stuck items are dropped. A problem returns if new work on the study meets it again.";
    const dismiss = () => api.post("admin/problems/dismiss", { uid: note.uid }).then(load);
    return noteRow(note, note.uid && h("span.row-actions", createConfirmingButton("Dismiss", "Dismiss this study's problems?", consequence, dismiss)));
  }

  const conflictRow = (conflict) =>
    setKey(row(describeConflict(conflict), createUidCell(conflict.study), createConflictButtons(conflict, load)), conflict.id);

  async function retry() {
    try {
      const { tasks } = await api.post("admin/retry");
      notify(tasks ? `Trying ${count(tasks, "item")} again. Each stays listed until it succeeds.` : "No work is waiting to be tried again.");
      load();
    } catch (error) {
      complain(error);
    }
  }

  const parts = Object.values(sections).map((each) => each.element);
  sections.conflicts.element.hidden = sections.stuck.element.hidden = true;
  const element = h("div.admin", h("header", h("h1", "Administration"), health), outage, figures, parts);
  load();
  return { element };
}

function summary({ status, disk, ae_title, dicom_port }) {
  const figure = (name, value, ...more) =>
    h("div", h("dt", name), h("dd", value.toLocaleString("en"), h("small", more)));
  const share = 1 - disk.free_bytes / disk.total_bytes;
  const behind = joined(
    status.waiting && `${count(status.waiting, "study", "studies")} without images`,
    status.reindexing && `${status.reindexing} to reindex`,
  );
  return h(
    "dl.figures",
    figure("Node", ae_title, `port ${dicom_port}`),
    figure("Studies", status.studies, count(status.instances, "object")),
    figure("Lesions", status.lesions, `and ${count(status.petct_studies, "PET-CT")}`),
    figure("Pending", status.pending, behind),
    figure("In the outbox", status.outbox),
    figure("Disk free", bytes(disk.free_bytes), `of ${bytes(disk.total_bytes)}`, bar(share)),
  );
}

function noteRow({ text, uid }, ...actions) {
  return setKey(row(sentence(text), createUidCell(uid), ...actions), `${uid} ${text.replace(/\d+/g, "")}`);
}

function deliveryRow(delivery, onReplaced) {
  const { id, state, peer, study, cards, queued, sent, who, cause, outdated, kos } = delivery;
  const progress = [
    h("p", h(`b${TONES[state]}`, capital(state)), state === "sent" && h("span.quiet", " at ", createTimeElement(sent))),
    cause && h("p.quiet", cause),
    state === "shadow" && cards > 0 && h("p", h("a", { href: `api/answers/${kos}/cards.png`, target: "_blank" }, "Show what it would file")),
    outdated && h("p.warning", "Shows a former label. ", button("Replace…", () => offerReplacement([delivery], onReplaced))),
  ];
  return setKey(row(id, progress, peer, createUidCell(study), cards, createTimeElement(queued), who), id);
}

function jobRow({ kind, subject, due, failed }) {
  const when = failed ? h("b.error", "Failed") : fromNow(Math.max(due - Date.now() / 1000, 0));
  return setKey(row(capital(kind), kind === "study" ? createUidCell(subject) : h("code", subject), when), `${kind} ${subject}`);
}
