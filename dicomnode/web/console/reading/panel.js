// The panel of similar cases: what is asked about, the settings, and the answer.

import { button, fill, h, loading, state } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { count, sentence } from "../lib/words.js";
import { DeliveryStatus } from "./deliveries.js";
import { filters, isFiltered, NO_FILTERS } from "./filters.js";
import { hitCard, picture } from "./hits.js";
import { labelText, tally } from "./labels.js";
import { createMeasurements } from "./measurements.js";
import { createOutcomeCounts } from "./outcomes.js";
import { sendAnswer } from "./send.js";

export class Panel {
  cards = [];
  #answer = null;
  #subjects = h("div.subjects", { role: "group", ariaLabel: "What to ask about" });
  #results = h("div.results");
  #deliveries;
  #summary = h("span.quiet", { role: "status" });

  /** `actions` has `ask(subject)`, `askSlice()`, `change(settings)` and `open(hit)`. */
  constructor(methods, actions, signal) {
    this.results = this.#results;
    this.#deliveries = new DeliveryStatus(signal);
    this.actions = actions;
    actions.identities.addEventListener("change", () => this.cards.forEach((card) => card.showIdentity()));
    this.filters = filters(methods, actions.change);
    this.sender = button("Send to PACS", () => sendAnswer(this.#answer, () => this.#followDeliveries()).catch(complain), { key: "S" });
    this.element = h(
      "aside.similar",
      { ariaLabel: "Similar cases" },
      this.#subjects,
      h("header", h("h2", "Similar cases"), this.#summary, this.sender),
      this.#deliveries.element,
      this.filters.element,
      this.#results,
    );
  }

  /** Lists the study's stored cases, and what is asked about if that is none of them. */
  showSubjects(study, stored, asked, answer) {
    const hadFocus = this.#subjects.contains(document.activeElement);
    const item = (found, path, title, onclick, isAsked) => {
      const facts = h("span.facts", h("span", h("b", title), " ", h("span.quiet", found.measure)), "label" in found && labelText(found.label));
      return button([picture(path, "--subject-px", ""), facts], onclick, { ariaPressed: isAsked });
    };
    const title = (found) => {
      if (!found.confirmed) return `Unconfirmed detection ${study.detections.indexOf(found) + 1}`;
      return found.box ? `Lesion ${study.lesions.indexOf(found) + 1}` : "PET-CT";
    };
    const own = answer && !asked && answer.query;
    fill(
      this.#subjects,
      own && item(own, `answers/${answer.answer_kos}`, own.box ? "Your mark" : "This slice", this.actions.recentre, true),
      stored.map((found) => [
        item(found, `cases/${found.id}`, title(found), () => this.actions.ask(found), found === asked),
        !found.box && button("Ask about the slice shown", this.actions.askSlice, { className: "slice", key: "T" }),
      ]),
    );
    const pressed = this.#subjects.querySelector("[aria-pressed=true]");
    pressed?.scrollIntoView({ block: "nearest", container: "nearest" });
    if (hadFocus) pressed?.focus();
  }

  /** The `remarks` say why a study has nothing to ask about, though it may seem to. */
  showInvitation(remarks) {
    this.#show(null, state(
      "Mark a lesion",
      "Click it, or draw a line across it or a box around it. The most similar earlier cases appear here.",
      ...remarks.map((text) => h("span.warning", sentence(text))),
    ));
  }

  /** The last hits stay, dimmed, so that a quick answer does not flash. */
  showWaiting() {
    if (!this.cards.length) this.#show(null, loading("Searching…"));
    this.#results.inert = this.sender.disabled = true;
    this.#results.ariaBusy = true;
    this.#summary.textContent = "Searching…";
  }

  showFailure(error, retry, query) {
    const { change } = this.actions;
    const reset = query.method ? button("Use the default method", () => change({ method: "" })) : isFiltered(query) && button("Clear filters", () => change(NO_FILTERS));
    this.#show(null, state("No answer", h("span.error", sentence(error.message)), retry ? button("Try again", retry) : reset));
  }

  showAnswer(answer, query, seconds, outline) {
    const { hits, caution } = answer;
    const { change, identities, open } = this.actions;
    const cards = hits.map((hit) => hitCard(answer, hit, identities, () => open(hit)));
    const widen = isFiltered(query) && button("Clear filters", () => change(NO_FILTERS));
    const why = widen ? "None passes the filters." : "The node holds no comparable case of another patient yet.";
    const measurements = [createMeasurements(answer.query, outline), this.actions.track.element];
    this.#show(answer, !hits.length ? [measurements, state(caution, why, widen)] : [
      measurements,
      caution && h("p.caution", caution),
      createOutcomeCounts(answer),
      tally(hits, (label) => change({ label: `"${label}"` })),
      h("ol.hits", { ariaLabel: "Hits" }, cards.map((card) => card.element)),
    ]);
    this.cards = cards;
    this.#summary.textContent = `${count(hits.length, "case")} in ${seconds.toFixed(2)} s`;
  }

  showPrior(outline) {
    this.#results.querySelector(".measurements").replaceWith(createMeasurements(this.#answer.query, outline));
    this.sender.disabled = false;
    this.#followDeliveries();
  }

  markOpen(hit) {
    const hadFocus = this.#results.contains(document.activeElement);
    this.cards.forEach((card, i) => (card.opener.ariaCurrent = i + 1 === hit?.rank));
    const card = hit && this.cards[hit.rank - 1];
    card?.element.scrollIntoView({ block: "nearest", container: "nearest" });
    if (hadFocus) card?.opener.focus({ preventScroll: true });
  }

  /** Settles once the pictures in view have come, or failed. */
  pictures() {
    const bottom = this.#results.getBoundingClientRect().bottom;
    const inView = [...this.#results.querySelectorAll("img")].filter((image) => image.y < bottom);
    return Promise.allSettled(inView.map((image) => image.decode()));
  }

  #followDeliveries = () => this.#deliveries.followAnswer(this.#answer?.hits.length || this.#answer?.prior ? this.#answer.answer_kos : "");

  #show(answer, content) {
    this.#answer = answer;
    this.#followDeliveries();
    this.cards = [];
    this.sender.disabled = !answer?.hits.length && !answer?.prior;
    this.#summary.textContent = "";
    Object.assign(this.#results, { inert: false, ariaBusy: false, scrollTop: 0 });
    fill(this.#results, content);
  }
}
