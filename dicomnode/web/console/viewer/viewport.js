// One stack on the screen. It sends "move" when the reader scrolls, pans or zooms it.

import { h } from "../lib/dom.js";
import { Captions } from "./captions.js";
import { GREY, INVERSE_GREY, Layer } from "./layer.js";
import { Overlay } from "./overlay.js";
import { Slices } from "./slices.js";

const [NARROWEST_MM, WIDEST_MM] = [15, 1500];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export class Viewport extends EventTarget {
  stack = null;
  index = 0;
  shown = null; // the slice on the screen, until `index` has been fetched
  centre = [0, 0]; // flat mm
  cases = [];
  draft = null; // the mark being drawn
  pointer = null; // flat mm
  crosshair = null; // the keyboard's pointer
  #field = null; // null fits the image
  #heading = 1;
  #layers = [new Layer(), new Layer()];
  #frame = 0;

  constructor(name, look, slices) {
    super();
    Object.assign(this, { look, slices });
    const goToOrdinal = (ordinal) => this.move({ index: this.stack.indexOf(ordinal) });
    this.captions = new Captions(name, goToOrdinal, () => slices.retry());
    this.canvas = h("canvas", { tabIndex: 0, role: "application", ariaLabel: name });
    const image = h("div.image", this.canvas, this.captions.lettering);
    this.element = h("div.viewport", image, this.captions.rail);
    new ResizeObserver(() => this.#draw()).observe(this.canvas);
    look.addEventListener("change", () => this.place({}));
  }

  get isFused() {
    return this.look.fused && Boolean(this.stack.pet_series);
  }

  get isFitted() {
    return this.#field === null;
  }

  /** The mm across the viewport's shorter side. */
  get field() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const [widthMm, heightMm] = this.stack.extent(this.index).size;
    return this.#field ?? Math.max(widthMm / width, heightMm / height) * Math.min(width, height);
  }

  /** From flat mm to CSS pixels. */
  get view() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const scaled = new DOMMatrix().translate(width / 2, height / 2).scale(Math.min(width, height) / this.field);
    return scaled.translate(-this.centre[0], -this.centre[1]);
  }

  show(stack, index = Math.floor(stack.count / 2)) {
    Object.assign(this, { stack, index, shown: null, draft: null, crosshair: null });
    this.outline(this.cases);
    this.place(this.whole());
  }

  clear() {
    this.stack = null;
    this.slices.release(this);
  }

  /** Those that lie on the stack are drawn; see `Overlay.outline`. */
  outline(cases) {
    this.cases = cases;
    if (this.stack) this.captions.describe(this.stack, cases.filter(this.stack.holds));
    this.redraw();
  }

  whole() {
    return { centre: this.stack.extent(this.index).centre, field: null };
  }

  place({ index = this.index, centre = this.centre, field = this.#field }) {
    if (!this.stack) return;
    this.#heading = Math.sign(index - this.index) || this.#heading;
    this.index = clamp(index, 0, this.stack.count - 1);
    this.centre = centre;
    this.#field = field && clamp(field, NARROWEST_MM, WIDEST_MM);
    const arrived = () => this.#isWaiting && this.redraw();
    this.slices.want(this, this.stack, this.index, this.#heading, this.isFused, arrived);
    this.redraw();
  }

  move(to) {
    const before = this.centre;
    this.place(to);
    const panned = this.centre.map((mm, i) => mm - before[i]);
    this.dispatchEvent(new CustomEvent("move", { detail: panned }));
  }

  scroll(slices) {
    this.move({ index: this.index + slices * this.stack.forward });
  }

  /** The flat point `about` stays where it is. */
  zoom(factor, about = this.centre) {
    const field = clamp(this.field / factor, NARROWEST_MM, WIDEST_MM);
    const centre = this.centre.map((at, i) => about[i] + ((at - about[i]) * field) / this.field);
    this.move({ centre, field });
  }

  /** Returns column and row on the slice shown, for a flat point. */
  pixelAt([x, y]) {
    const pixel = this.stack.placement(this.shown ?? this.index).inverse().transformPoint({ x, y });
    return [pixel.x, pixel.y];
  }

  redraw() {
    this.#frame ||= requestAnimationFrame(() => ((this.#frame = 0), this.#draw()));
  }

  get #isWaiting() {
    return this.element.ariaBusy !== "false";
  }

  #planes(index) {
    return Slices.addresses(this.stack, index, this.isFused).map((each) => this.slices.get(each));
  }

  /** Goes as far towards `index` as slices have come. */
  #advance() {
    const hasCome = (index) => this.#planes(index).every(Boolean);
    const last = this.shown ?? this.index;
    let index = this.index;
    while (index !== last && !hasCome(index)) index += Math.sign(last - index);
    this.shown = this.#planes(index)[0] ? index : null;
  }

  #draw() {
    const { canvas, stack, look } = this;
    if (!stack || !canvas.clientWidth || !canvas.clientHeight) return;
    this.#advance();
    const planes = this.shown === null ? [] : this.#planes(this.shown);
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
    const context = canvas.getContext("2d", { alpha: false });
    const [screen, view] = [new DOMMatrix().scale(devicePixelRatio), this.view];
    if (planes[0]?.values) {
      context.setTransform(screen.multiply(view).multiply(stack.placement(this.shown)));
      context.imageSmoothingQuality = "high";
      planes.forEach((plane, i) => {
        if (!plane?.values) return;
        const picture = this.#layers[i].paint(plane, ...this.#colouring(i));
        context.drawImage(picture, 0, 0, stack.columns, stack.rows);
      });
      context.setTransform(screen);
      const overlay = new Overlay(context, view);
      const cases = look.outlined ? this.cases.filter(stack.holds) : [];
      for (const each of cases) overlay.outline(stack, this.shown, each);
      if (this.draft) overlay.draft(this.draft);
      if (this.crosshair) overlay.crosshair(this.crosshair);
    }
    const error = planes.find((plane) => plane?.error)?.error;
    this.element.ariaBusy = Boolean(error) || this.shown !== this.index || !planes.every(Boolean);
    this.captions.update(this, error, this.#readings(planes), planes[0]?.isPreview);
  }

  #colouring(layer) {
    const { window, suvTop, hot } = this.look;
    if (layer || this.stack.modality === "PT") return [layer ? hot : INVERSE_GREY, 0, suvTop];
    return [GREY, window.level_hu - window.width_hu / 2, window.level_hu + window.width_hu / 2];
  }

  /** The HU and SUV under the pointer. */
  #readings(planes) {
    const point = this.crosshair ?? this.pointer;
    const [column, row] = point ? this.pixelAt(point) : [-1, -1];
    const [x, y] = [column / this.stack.columns, row / this.stack.rows];
    if (Math.min(x, y) < 0 || Math.max(x, y) >= 1) return [];
    return planes.filter((plane) => plane?.values).map(({ rows, columns, values }) => {
      const value = values[Math.floor(y * rows) * columns + Math.floor(x * columns)];
      return values instanceof Int16Array ? `${value} HU` : `SUV ${value.toFixed(1)}`;
    });
  }
}
