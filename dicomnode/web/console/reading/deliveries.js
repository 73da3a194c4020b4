// Whether the hits on display have been sent. It follows each delivery until it has arrived.

import { api, later, latestOnly } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { patchChildren } from "../lib/patch.js";
import { formatTime } from "../lib/times.js";
import { sentence } from "../lib/words.js";

/** @import { Delivery } from "../lib/types.js" */

const POLL_INTERVAL_MS = 1000;

/** @param {Delivery} delivery */
export const describeEarlierDelivery = ({ peer, sent, queued }) =>
  sent ? `Already sent at ${formatTime(sent)} to ${peer}.` : `Already queued at ${formatTime(queued)} for ${peer}.`;

/** @param {Delivery} delivery */
function createStatusLine({ state, peer, sent, cause }) {
  if (state === "stuck") {
    const text = cause.replace(/ \(attempt \d+; the next .*\)$/, ". The node keeps trying");
    return h("p.error", `Not yet delivered to ${peer}. ${sentence(text)}`);
  }
  if (state === "sent" && sent) return h("p.good", `Delivered to ${peer} at ${formatTime(sent)}.`);
  return h("p.warning", `Sending to ${peer}…`);
}

export class DeliveryStatus {
  /** @type {HTMLElement} */
  element = h("div.deliveries", { role: "status", ariaLabel: "Delivery" });
  /** @type {Set<string>} Peers for which a delivery of this answer has been listed. */
  #peers = new Set();
  #answerUid = "";
  #renewSignal;

  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.#renewSignal = latestOnly(signal);
  }

  /** @param {string} answerUid Empty if no answer is displayed. */
  async followAnswer(answerUid) {
    const signal = this.#renewSignal();
    if (answerUid !== this.#answerUid) {
      this.#peers.clear();
      this.element.replaceChildren();
    }
    this.#answerUid = answerUid;
    if (!answerUid) return;
    let isPending;
    try {
      /** @type {Delivery[]} */
      const deliveries = await api.get(`answers/${answerUid}/deliveries`, {}, signal);
      const currentPeers = new Set(deliveries.map(({ peer }) => peer));
      const withdrawn = [...this.#peers.difference(currentPeers)].map((peer) =>
        h("p.warning", `The answer for ${peer} was dropped, or rebuilt because a case changed.`),
      );
      this.#peers = this.#peers.union(currentPeers);
      patchChildren(this.element, [...deliveries.map(createStatusLine), ...withdrawn]);
      isPending = deliveries.some(({ state }) => state !== "sent");
    } catch (error) {
      const { message, status } = /** @type {Error & { status?: number }} */ (error);
      if (signal.aborted || !this.#peers.size) return;
      patchChildren(this.element, [h("p.warning", sentence(`the state of the delivery is unknown: ${message}`))]);
      isPending = !status || status >= 500;
    }
    if (isPending) later(POLL_INTERVAL_MS, signal, () => this.followAnswer(answerUid));
  }
}
