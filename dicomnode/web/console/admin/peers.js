// The table of peers. Every result in it has its time, and none outlives a later, contrary one.

import { api } from "../lib/api.js";
import { button, h, row } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { setKey } from "../lib/patch.js";
import { createTimeElement } from "../lib/times.js";
import { capital, joined, sentence } from "../lib/words.js";
import { createSection } from "./widgets.js";

/**
 * @typedef {object} Peer
 * @property {string} title
 * @property {string} host
 * @property {number | null} port
 * @property {string | null} url
 * @property {string[]} may
 * @property {boolean} tls
 * @property {boolean | null} reachable
 * @property {string | null} checked
 * @property {string | null} last_reached
 * @property {string} error
 * @property {boolean} is_required
 * @property {boolean} has_outage
 *
 * @typedef {{ peer: string, service: string, ok: boolean, text: string }} Finding
 * @typedef {{ timeMs: number, findings: Finding[], reachable?: boolean | null }} Check
 */

const NO_PEERS = "None is listed, so any caller on this machine may store, and only the node's user may query.";

export class PeersSection {
  /** @type {Map<string, Check>} By AE title. */
  #checks = new Map();
  #isChecking = false;
  #checkButton;
  #section;

  /**
   * @param {AbortSignal} signal
   * @param {() => unknown} reload
   */
  constructor(signal, reload) {
    this.#checkButton = button("Check peers", () => this.#checkPeers(signal).then(reload));
    this.#section = createSection("Peers", ["AE title", "Address", "May", "State", "Services"], this.#checkButton);
    this.element = this.#section.element;
  }

  /** @param {Peer[]} peers */
  showPeers(peers) {
    for (const { title, reachable } of peers) {
      const check = this.#checks.get(title);
      if (check && check.reachable === undefined) check.reachable = reachable;
      if (check?.reachable !== reachable) this.#checks.delete(title);
    }
    this.#checkButton.disabled = this.#isChecking || !peers.length;
    this.#section.showRows(peers.map((peer) => this.#createRow(peer)), NO_PEERS);
  }

  /**
   * Returns what the table shows as failed and the node's own problems leave out.
   * @param {Peer[]} peers
   */
  listProblems(peers) {
    return peers.flatMap(({ title, reachable, is_required, has_outage }) => {
      if (reachable === false) return is_required || has_outage ? [] : [`${title} is unreachable; no rule depends on it`];
      const failures = this.#checks.get(title)?.findings.filter(({ ok }) => !ok) ?? [];
      return failures.map(({ service, text }) => `${title} failed the check of ${service}: ${text}`);
    });
  }

  /** @param {AbortSignal} signal */
  async #checkPeers(signal) {
    this.#isChecking = true;
    Object.assign(this.#checkButton, { disabled: true, textContent: "Calling…" });
    try {
      /** @type {Finding[]} */
      const allFindings = await api.post("admin/peers/check", undefined, signal);
      const byPeer = [...Map.groupBy(allFindings, ({ peer }) => peer)];
      this.#checks = new Map(byPeer.map(([title, findings]) => [title, { timeMs: Date.now(), findings }]));
    } catch (error) {
      complain(error);
    }
    this.#isChecking = false;
    Object.assign(this.#checkButton, { disabled: false, textContent: "Check peers" });
  }

  /** @param {Peer} peer */
  #createRow(peer) {
    const { title, host, port, url, may, tls } = peer;
    const check = this.#checks.get(title);
    const lines = (check?.findings ?? [])
      .filter(({ service, text }) => service !== "none" && text !== peer.error)
      .map(({ ok, service, text }) => h(ok ? "p" : "p.error", `${capital(service)}: ${text}`));
    const services =
      check && lines.length ? [lines, h("p.quiet", "at ", createTimeElement(check.timeMs))] : h("span.quiet", "Not checked");
    const address = joined(port ? `${host}:${port}` : host, tls && "TLS", url);
    return setKey(row(title, address, may.join(", "), describeState(peer), services), title);
  }
}

/** @param {Peer} peer */
function describeState({ port, url, reachable, checked, last_reached, error, has_outage }) {
  if (!checked) return h("span.quiet", port || url ? "Not called yet" : "No port, so never called");
  const time = h("span.quiet", " at ", createTimeElement(checked));
  if (reachable && has_outage) return [h("p", h("b.warning", "Responding"), time), h("p.quiet", "Its stuck work has yet to succeed.")];
  if (reachable) return h("p", h("b.good", "Reachable"), time);
  const lastReached = last_reached && [" Last reached at ", createTimeElement(last_reached), "."];
  return [h("p", h("b.error", "Unreachable"), time), h("p.quiet", sentence(error), lastReached)];
}
