// The asker's viewport and, while a hit is open, the hit's beside it.

import { fill, h } from "../lib/dom.js";
import { followMouse } from "../viewer/mouse.js";
import { Slices } from "../viewer/slices.js";
import { Viewport } from "../viewer/viewport.js";

const CHEST_MM = 400;
const AROUND_LESION_MM = 80;
const MIN_COMPARISON_DRAG_PX = 10;

export class Stage {
  #pair = null; // the two cases, while they are compared
  #before = null; // how the asker's viewport stood until then

  /** `marked(draft)` takes each mark that is drawn in the asker's viewport. */
  constructor(look, signal, marked) {
    this.look = look;
    this.slices = new Slices(signal);
    this.query = new Viewport("This study", look, this.slices);
    this.hit = new Viewport("Similar case", look, this.slices);
    this.active = this.query; // the one that the keys move
    this.queryHeading = h("div.heading");
    this.hitHeading = h("div.heading");
    this.hitPane = h("section.pane.other", { hidden: true }, this.hitHeading, this.hit.element);
    const queryPane = h("section.pane", this.queryHeading, this.query.element);
    this.element = h("div.stage", queryPane, this.hitPane);
    followMouse(this.query, (draft) => {
      const dragPx = Math.hypot(...draft.to.map((mm, i) => mm - draft.from[i])) * this.query.view.a;
      if (!this.#pair || dragPx >= MIN_COMPARISON_DRAG_PX) return marked(draft);
      this.query.draft = null;
      this.query.redraw();
    });
    followMouse(this.hit);
    for (const viewport of [this.query, this.hit]) {
      viewport.addEventListener("move", ({ detail }) => this.#follow(viewport, detail));
      viewport.element.addEventListener("focusin", () => (this.active = viewport));
    }
    let wasLinked = look.linked;
    look.addEventListener("change", () => {
      this.element.dataset.tool = look.tool;
      if (look.linked && !wasLinked) this.#follow(this.active);
      wasLinked = look.linked;
      this.markEndOfSeries();
    });
  }

  get isComparing() {
    return Boolean(this.#pair);
  }

  /** Brings a case's central slice to a viewport. */
  goTo(viewport, stack, found) {
    const index = stack.nearest(stack.depth(found.centre));
    if (viewport.stack !== stack) return viewport.show(stack, index);
    const offCentre = stack.flat(found.centre).map((mm, i) => Math.abs(mm - viewport.centre[i]));
    viewport.place({ index });
    if (Math.max(...offCentre) > viewport.field / 2) viewport.place(viewport.whole());
  }

  /** Each side is `{ stack, found }`. Both are shown at one scale, centred on their cases. */
  compare(query, hit, heading) {
    const { centre, field, isFitted } = this.query;
    this.#before ??= { stack: this.query.stack, centre, field: isFitted ? null : field };
    this.#pair = new Map([[this.query, query], [this.hit, hit]]);
    this.hitPane.hidden = false;
    fill(this.hitHeading, heading);
    this.element.scrollIntoView({ block: "nearest" });
    this.recentre();
  }

  recentre() {
    const widths = [...this.#pair.values()].map(({ stack, found: { box } }) =>
      box ? Math.max(box[3] - box[0], box[4] - box[1]) : Math.max(...stack.extent(0).size),
    );
    const widest = Math.max(...widths);
    const isLesion = this.#pair.get(this.query).found.box;
    const field = isLesion ? 1.5 * widest + AROUND_LESION_MM : Math.min(widest, CHEST_MM);
    for (const [viewport, { stack, found }] of this.#pair) {
      this.goTo(viewport, stack, found);
      viewport.place({ centre: this.#origin(viewport).centre, field });
    }
    this.markEndOfSeries();
  }

  /** Shows the whole slice, in both viewports if they are linked. */
  fit() {
    const { active } = this;
    active.place(active.whole());
    if (!this.#pair || !this.look.linked) return;
    const other = this.#otherThan(active);
    other.place({ ...other.whole(), field: active.field });
  }

  closeHit() {
    if (!this.#pair) return;
    if (this.hitPane.contains(document.activeElement)) this.query.canvas.focus();
    this.query.place(this.#before.stack === this.query.stack ? this.#before : this.query.whole());
    this.#pair = this.#before = null;
    this.active = this.query;
    this.hitPane.hidden = true;
    this.hit.clear();
    this.markEndOfSeries();
  }

  /** A linked viewport says so when the other has gone past its first or last slice. */
  markEndOfSeries() {
    for (const viewport of [this.query, this.hit]) {
      let beyondMm = 0;
      if (this.#pair && this.look.linked) {
        const { depths, thickness_mm } = viewport.stack;
        const depth = this.#getLinkedDepth(this.#otherThan(viewport));
        const distanceMm = Math.max(Math.min(...depths) - depth, depth - Math.max(...depths));
        const halfStepMm = Math.abs(depths[1] - depths[0] || thickness_mm) / 2;
        beyondMm = distanceMm > halfStepMm + 0.01 ? distanceMm : 0;
      }
      viewport.captions.showEndOfSeries(beyondMm);
    }
  }

  /** The depth in the other viewport that stands for the leader's slice. */
  #getLinkedDepth(leader) {
    const [from, to] = [this.#origin(leader), this.#origin(this.#otherThan(leader))];
    return to.depth + leader.stack.depths[leader.index] - from.depth;
  }

  #otherThan = (viewport) => (viewport === this.query ? this.hit : this.query);

  /** The place in a viewport that stands for the same as the other's does. */
  #origin(viewport) {
    const { stack } = viewport;
    const { found } = this.#pair.get(viewport);
    const index = stack.nearest(stack.depth(found.centre));
    const centre = found.box ? stack.flat(found.centre) : stack.extent(index).centre;
    return { depth: stack.depths[index], centre };
  }

  /** The other viewport goes as many mm from its case, whatever its slices' thickness. */
  #follow(leader, panned = [0, 0]) {
    if (!this.#pair || !this.look.linked) return;
    const follower = this.#otherThan(leader);
    const index = follower.stack.nearest(this.#getLinkedDepth(leader));
    const centre = follower.centre.map((mm, i) => mm + panned[i]);
    follower.place({ index, centre, field: leader.field });
    this.markEndOfSeries();
  }
}
