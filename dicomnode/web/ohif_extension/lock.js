// Locks OHIF while its user has no session. A page with measurements is hidden, and stays in memory
// until that user returns or signs out. Any other page is discarded.

import { h } from "../console/lib/dom.js";
import {
  formatUserName,
  hasDirectoryLogin,
  hasSignedOut,
  isSameUser,
  SessionMonitor,
} from "../console/lib/session-monitor.js";
import {
  assignTab,
  discardPage,
  hasSessionExpired,
  isHistoryEntryStale,
} from "../console/lib/tab-owner.js";
import { signInPage } from "../console/pages/sign-in.js";

/** @import { User } from "../console/lib/session-monitor.js" */

const HOME_PATH = "/ohif/";
const KEY_EVENTS = ["keydown", "keypress", "keyup"];
const EXPIRED_MESSAGE = "the session has ended. Sign in again to continue where you were";
const SIGN_OUT_QUESTION = "Sign out, and discard any unsaved measurements?";
const OTHER_USER_MESSAGE =
  "this tab holds another user's measurements, which may be unsaved. They stay hidden until that " +
  "user signs in again";

/** @param {Event} event */
const stopPropagation = (event) => event.stopPropagation();

export class SessionLock {
  /** @type {User | null} */
  #owner = null;
  #monitor = new SessionMonitor((user) => this.#onUserChange(user));
  #hasAnnotations;
  #dialog = /** @type {HTMLDialogElement} */ (h("dialog.similar.lock", { closedBy: "none" }));
  /** @type {PromiseWithResolvers<void> | null} */
  #unlocking = Promise.withResolvers();

  /** @param {() => unknown} hasAnnotations Whether discarding the page could lose work. */
  constructor(hasAnnotations) {
    this.#hasAnnotations = hasAnnotations;
    this.#dialog.onclose = () => this.#dialog.isConnected && this.#dialog.showModal();
    this.#dialog.onpointerdown = stopPropagation; // or OHIF closes its own dialog behind this one
    addEventListener("popstate", () => isHistoryEntryStale() && discardPage(HOME_PATH));
    for (const type of ["storage", "visibilitychange"]) {
      addEventListener(
        type,
        () => this.#owner && hasSignedOut(this.#owner) && discardPage(HOME_PATH),
      );
    }
  }

  /** Resolve once the page's own user has a session. Call it at the start, and after a 401. */
  async waitForSession() {
    if (!this.#dialog.isConnected) await this.#monitor.checkSession();
    await this.#unlocking?.promise;
  }

  /** @returns {HTMLElement} The user's name, and a button that signs out. */
  createAccountLine() {
    const name = h("span", `Signed in as ${this.#owner ? formatUserName(this.#owner) : ""}`);
    const onclick = () => {
      if (this.#hasAnnotations() && !confirm(SIGN_OUT_QUESTION)) return;
      this.#monitor.signOut().catch(() => (name.textContent = "Not signed out: no response"));
    };
    return h("div.account", name, h("button.link", { onclick }, "Sign out"));
  }

  /** @param {User | null} user */
  #onUserChange(user) {
    const owner = this.#owner;
    if (owner && isSameUser(owner, user)) return this.#unlock();
    if (!owner && !isHistoryEntryStale()) {
      if (!assignTab(user, HOME_PATH)) return;
      this.#owner = user;
      return user ? this.#unlock() : this.#lock(hasSessionExpired() ? EXPIRED_MESSAGE : "");
    }
    if (!owner || hasSignedOut(owner) || !this.#hasAnnotations()) {
      this.#unlocking ??= Promise.withResolvers();
      return discardPage(HOME_PATH);
    }
    const onclick = () => discardPage(HOME_PATH);
    const discardButton = h("button", { type: "button", onclick }, "Discard them and continue");
    this.#lock(user ? OTHER_USER_MESSAGE : EXPIRED_MESSAGE, user && discardButton);
  }

  /**
   * @param {string} message
   * @param {HTMLElement | null} [discardButton]
   */
  async #lock(message, discardButton) {
    this.#unlocking ??= Promise.withResolvers();
    for (const type of KEY_EVENTS) addEventListener(type, stopPropagation, true); // OHIF's hotkeys
    this.#dialog.replaceChildren();
    if (!this.#dialog.isConnected) {
      document.body.append(this.#dialog);
      this.#dialog.showModal();
    }
    const form = signInPage(
      message,
      this.#monitor,
      await hasDirectoryLogin(),
      Boolean(this.#owner),
    );
    if (discardButton) form.element.querySelector("[role=alert]")?.after(discardButton);
    this.#dialog.replaceChildren(form.element);
    form.focus();
  }

  #unlock() {
    for (const type of KEY_EVENTS) removeEventListener(type, stopPropagation, true);
    this.#dialog.remove();
    this.#dialog.close();
    this.#unlocking?.resolve();
    this.#unlocking = null;
  }
}
