// The review of detections: one key confirms or rejects each, the likeliest first.

import { api, session, url } from "../lib/api.js";
import { button, fill, h, loading, state } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { studyPath } from "../lib/route.js";
import { bind } from "../lib/shortcuts.js";
import { count, sentence } from "../lib/words.js";

/**
 * @typedef {object} Detection
 * @property {number} id
 * @property {string} uid
 * @property {string} study
 * @property {number | null} score
 * @property {Record<string, string>} facts
 * @property {HTMLImageElement[]} [images]
 *
 * @typedef {object} Decision
 * @property {Detection} detection
 * @property {"confirm" | "reject" | "skip"} action
 * @property {string} [reviewId] Set once the node has stored it.
 */

const PAGE_SIZE = 40;
const MAX_PAGE_SIZE = 200;
const PRELOADED_COUNT = 4;
const IMAGE_PX = 448;
const SLICE_STEPS = [2, 1, 0, -1, -2];
const SLICE_NAMES = ["Above", "Upper part", "Centre", "Lower part", "Below"];
const ACTION_NAMES = { confirm: "confirmed", reject: "rejected", skip: "skipped" };
const UNDO_RETRY_MS = 200;
const UNDO_ATTEMPT_COUNT = 50;

/** @param {AbortSignal} signal */
export function createDetectionsPage(signal) {
  if (!session.isAdministrator) {
    return { element: state("Detections are reviewed by administrators", h("a", { href: "#/" }, "Show the studies")) };
  }
  const element = h("div.detections", loading("Loading…"));
  /** @type {Detection[]} */
  let queue = [];
  /** @type {Decision[]} */
  const decisions = [];
  let remainingCount = 0;
  let isLoading = true;
  // Requests run in order, so that an undo follows the review that it removes.
  let requests = Promise.resolve();

  /** @param {() => Promise<unknown>} send */
  function enqueueRequest(send) {
    requests = requests.then(send).then(() => {}, complain);
  }

  /** @param {number} extraCount */
  function fetchDetections(extraCount = 0) {
    const skippedCount = decisions.filter(({ action }) => action === "skip").length;
    return api.get("detections", { limit: Math.min(PAGE_SIZE + skippedCount + extraCount, MAX_PAGE_SIZE) }, signal);
  }

  async function refillQueue() {
    try {
      const page = await fetchDetections();
      const knownUids = new Set([...queue, ...decisions.map(({ detection }) => detection)].map(({ uid }) => uid));
      if (!knownUids.size) remainingCount = page.count;
      queue.push(...page.detections.filter((/** @type {Detection} */ { uid }) => !knownUids.has(uid)));
    } finally {
      isLoading = false;
      render();
    }
  }

  /** @param {Detection} detection */
  function getImages(detection) {
    detection.images ??= SLICE_STEPS.map((step, index) => {
      const src = url(`api/detections/${detection.id}/picture`, { size: IMAGE_PX, step });
      return h("img", { src, alt: SLICE_NAMES[index], width: IMAGE_PX, height: IMAGE_PX });
    });
    return /** @type {HTMLImageElement[]} */ (detection.images);
  }

  /** @param {Decision["action"]} action */
  function decide(action) {
    const [detection] = queue;
    // A detection whose image has yet to appear cannot be judged.
    if (!detection || (action !== "skip" && !getImages(detection)[SLICE_STEPS.indexOf(0)].naturalWidth)) return;
    /** @type {Decision} */
    const decision = { detection, action };
    decisions.push(decision);
    queue.shift();
    if (action !== "skip") {
      remainingCount -= 1;
      enqueueRequest(() => storeDecision(decision));
    }
    if (queue.length <= PRELOADED_COUNT && !isLoading) {
      isLoading = true;
      enqueueRequest(refillQueue);
    }
    render();
  }

  /** @param {Decision} decision */
  async function storeDecision(decision) {
    const { detection, action } = decision;
    try {
      decision.reviewId = (await api.put(`detections/${detection.uid}/review`, { decision: action })).id;
    } catch (error) {
      decisions.splice(decisions.indexOf(decision), 1);
      const isGone = [400, 404].includes(/** @type {{ status: number }} */ (error).status);
      if (!isGone) {
        remainingCount += 1;
        queue.splice(1, 0, detection);
      }
      render();
      throw error;
    }
  }

  function undoDecision() {
    enqueueRequest(async () => {
      const decision = decisions.at(-1);
      if (!decision) return;
      let { detection } = decision;
      if (decision.reviewId) {
        await api.delete(`studies/${encodeURIComponent(detection.study)}/reviews/${decision.reviewId}`);
        remainingCount += 1;
        decision.reviewId = undefined;
        detection = await waitUntilListed(detection);
      }
      decisions.splice(decisions.indexOf(decision), 1);
      queue = [detection, ...queue.filter(({ uid }) => uid !== detection.uid)];
      render();
    });
  }

  /**
   * A rejected detection is indexed again by its study's job, under a new case ID.
   * @param {Detection} detection
   * @returns {Promise<Detection>}
   */
  async function waitUntilListed(detection) {
    for (let attempt = 0; attempt < UNDO_ATTEMPT_COUNT; attempt += 1) {
      const { detections } = await fetchDetections(decisions.length);
      const listed = detections.find((/** @type {Detection} */ { uid }) => uid === detection.uid);
      if (listed) return { ...listed, images: detection.images };
      await new Promise((resolve) => setTimeout(resolve, UNDO_RETRY_MS));
    }
    return detection;
  }

  function render() {
    const [detection] = queue;
    const last = decisions.at(-1);
    const undo = button("Undo", undoDecision, { key: "U", disabled: !last });
    const status = h("p.quiet", { role: "status" }, last && sentence(`the last one was ${ACTION_NAMES[last.action]}`));
    if (!detection) {
      const empty = isLoading ? loading("Loading…") : state("No detection is left to review");
      return fill(element, empty, h("div.actions", undo, status));
    }
    const figures = getImages(detection).map((image, index) => h("figure", image, h("figcaption", SLICE_NAMES[index])));
    const facts = { ...detection.facts, ...(detection.score !== null && { "Detector score": detection.score.toFixed(2) }) };
    const href = `#${url(studyPath(detection.study), { case: detection.id })}`;
    fill(
      element,
      h("header", h("h1", "Is this a lesion?"), h("span.quiet", `${count(remainingCount, "detection")} to review`)),
      h("div.slices", figures),
      h("dl", Object.entries(facts).map(([name, text]) => h("div", h("dt", name), h("dd", text)))),
      h(
        "div.actions",
        button("Confirm", () => decide("confirm"), { key: "Y" }),
        button("Reject", () => decide("reject"), { key: "N" }),
        button("Skip", () => decide("skip"), { key: "S" }),
        undo,
        h("a", { href, target: "_blank" }, "Open the study"),
        status,
      ),
    );
    queue.slice(1, 1 + PRELOADED_COUNT).forEach(getImages);
  }

  // One key press is one decision, however long the key is held.
  addEventListener("keydown", (event) => event.repeat && event.key.length === 1 && event.preventDefault(), { signal, capture: true });
  bind(signal, "Detections", [
    ["Y N", "Confirm or reject", (/** @type {number} */ index) => decide(index ? "reject" : "confirm")],
    ["S", "Skip", () => decide("skip")],
    ["U", "Undo", undoDecision],
  ]);
  enqueueRequest(refillQueue);
  return { element };
}
