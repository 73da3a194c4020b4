// An open hit's report sentences and pathology. Names, IDs and dates are masked until a reveal.

import { api, latestOnly, session, url } from "../lib/api.js";
import { button, fill, h } from "../lib/dom.js";
import { complain, notify } from "../lib/notices.js";
import { createLinkContent, saveDecision } from "./links.js";

/**
 * @import { Identities } from "../reading/identities.js"
 * @import { Hit } from "../lib/types.js"
 * @import { Link } from "./links.js"
 */

export class HitReports {
  /** @type {HTMLElement} */
  element = h("section.hit-reports", { hidden: true, ariaLabel: "Reports" });
  /** @type {Hit | null} */
  #hit = null;
  #identities;
  #onUnlinked;
  #createSignal;

  /**
   * @param {Identities} identities
   * @param {() => void} onUnlinked
   * @param {AbortSignal} signal
   */
  constructor(identities, onUnlinked, signal) {
    this.#identities = identities;
    this.#onUnlinked = onUnlinked;
    this.#createSignal = latestOnly(signal);
    identities.addEventListener("change", () => this.showHit(this.#hit));
  }

  /** @param {Hit | null} hit */
  async showHit(hit) {
    const signal = this.#createSignal();
    this.element.hidden ||= hit !== this.#hit;
    this.#hit = hit;
    if (!hit?.box) return;
    const identify = Boolean(this.#identities.getStudy(hit.study));
    const parameters = { study: hit.study, series: hit.series, box: hit.box.join(","), identify };
    try {
      /** @type {Link[]} */
      const links = await api.get("lesion-links", parameters, signal);
      fill(this.element, h("ul", links.map((link) => this.#createItem(link))));
      this.element.hidden = !links.length;
    } catch (error) {
      complain(error);
    }
  }

  /** @param {Link} link */
  #createItem(link) {
    const unlink = async () => {
      await saveDecision(link, { action: "unlink" });
      const href = `#${url("/review", { report: link.report, key: link.key })}`;
      notify("The link is undone. ", h("a", { href }, "Review it"));
      this.showHit(this.#hit);
      this.#onUnlinked();
    };
    const undoButton = button("Undo link", () => unlink().catch(complain));
    return h("li", h("div", createLinkContent(link)), session.isAdministrator && undoButton);
  }
}
