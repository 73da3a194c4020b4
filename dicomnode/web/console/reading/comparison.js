// An open hit: its images beside the asker's, and why it matched.

import { api, latestOnly } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { complain } from "../lib/notices.js";
import { sentence } from "../lib/words.js";
import { HitReports } from "../reports/hit-reports.js";
import { Stack } from "../viewer/stack.js";
import { createComparisonTable } from "./comparison-table.js";
import { hitHeading } from "./headings.js";
import { hitPath } from "./hits.js";
import { editLabel } from "./labels.js";
import { fetchOutline } from "./measurements.js";
import { shares, whyHeading } from "./why.js";

export const isSameCase = (a, b) =>
  ["kind", "series", "phase", "centre", "box"].every((key) => `${a[key]}` === `${b[key]}`);

export class Comparison {
  element = h("section.why", { hidden: true, ariaLabel: "Why it matched" });
  hit = null;
  queryLines = [];
  #study = null;

  /** `reading` is told to `redraw`, `closeHit` and `askAgain`. */
  constructor(stage, reading, signal) {
    Object.assign(this, { stage, reading, next: latestOnly(signal) });
    this.reports = new HitReports(reading.identities, () => reading.askAgain(), signal);
    reading.identities.addEventListener("change", () => {
      if (!this.#study) return;
      if (stage.hitHeading.contains(document.activeElement)) stage.hit.canvas.focus({ focusVisible: false });
      fill(stage.hitHeading, this.#createHeading());
    });
  }

  async open(answer, queryStack, hit, onShown) {
    const signal = this.next();
    Object.assign(this, { hit, queryLines: [] });
    this.#study = null;
    try {
      const [study, outline] = await Promise.all([api.get(`${hitPath(answer, hit)}/study`, {}, signal), fetchOutline(hitPath(answer, hit), hit, signal)]);
      signal.throwIfAborted();
      const stack = study.stacks.map((each) => new Stack(each)).find((each) => each.holds(hit));
      if (!stack) throw new Error("that case's images are no longer stored");
      this.#study = study;
      this.stage.hit.outline([{ ...hit, asked: true, outline }]);
      this.stage.compare({ stack: queryStack, found: answer.query }, { stack, found: hit }, this.#createHeading());
      onShown();
      this.reports.showHit(hit);
      this.reading.redraw();
      await this.#explain(answer, hit, outline, signal);
    } catch (error) {
      if (signal.aborted) return;
      complain(error);
      this.reading.closeHit();
      if ([400, 404].includes(error.status)) this.reading.askAgain();
    }
  }

  close() {
    this.next();
    Object.assign(this, { hit: null, queryLines: [] });
    this.#study = null;
    this.element.hidden = true;
    this.reports.showHit(null);
    this.stage.closeHit();
    this.reading.redraw();
  }

  editLabel() {
    if (!this.#study) return;
    const { identities } = this.reading;
    const study = identities.getStudy(this.hit.study) ?? { ...this.#study, identified: false, isRedacted: this.hit.label_redacted };
    const lesion = study.lesions.find((each) => isSameCase(each, this.hit));
    editLabel(study, lesion, () => identities.reloadStudy(study.study).then(() => this.reading.askAgain(), complain));
  }

  #createHeading = () => hitHeading(this.hit, this.reading.identities, () => this.editLabel(), () => this.reading.closeHit());

  async #explain(answer, hit, outline, signal) {
    const show = (content) => fill(this.element, whyHeading(answer, hit), content);
    show(h("p.quiet", "Comparing…"));
    this.element.hidden = false;
    try {
      const why = await api.get(`${hitPath(answer, hit)}/why`, {}, signal);
      show([createComparisonTable(why.comparison), shares(why)]);
      this.queryLines = why.query_lines;
      this.stage.hit.outline([{ ...hit, asked: true, lines: why.hit_lines, outline }]);
      this.reading.redraw();
    } catch (error) {
      if (!signal.aborted) show(h("p.error", sentence(error.message)));
    }
  }
}
