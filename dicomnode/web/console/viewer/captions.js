// The lettering around a viewport's image, and the slider beside it.

import { button, fill, h } from "../lib/dom.js";
import { joined, sentence } from "../lib/words.js";

const BARS_MM = [1, 2, 5, 10, 20, 50, 100];
const LONGEST_BAR_PX = 120;

export class Captions {
  #sides = ["left", "right", "top", "bottom"].map((side) => h(`span.side.${side}`));
  #series = h("span.corner.top.left");
  #place = h("span.corner.top.right");
  #window = h("span");
  #value = h("span.value");
  #scale = h("span.scale");
  #uptake = h("span.uptake");
  #status = h("div.status", { role: "status" });
  #end = h("div.series-end", { role: "status", hidden: true });
  #ticks = h("div.ticks");
  #slider;
  #retry;

  constructor(name, goToOrdinal, retry) {
    const oninput = ({ target }) => goToOrdinal(target.valueAsNumber);
    this.#slider = h("input", { type: "range", min: 1, ariaLabel: `${name}: slice`, oninput });
    this.#retry = button("Try again", retry);
    this.lettering = [
      this.#end,
      h("span.corner.bottom.left", this.#value, this.#window),
      h("span.corner.bottom.right", this.#uptake, this.#scale),
      this.#sides,
      this.#series,
      this.#place,
      this.#status,
    ];
    this.rail = h("div.rail", this.#ticks, this.#slider);
  }

  showEndOfSeries(beyondMm) {
    this.#end.hidden = !beyondMm;
    fill(this.#end, beyondMm > 0 && h("p", `End of series. The other image is ${Number(beyondMm.toFixed(1))} mm further.`));
  }

  /** Each case gets a tick on the slider. */
  describe(stack, cases) {
    stack.sides.forEach((letters, i) => (this.#sides[i].textContent = letters));
    this.#series.textContent = `${seriesName(stack)}\n${Number(stack.thickness_mm.toFixed(2))} mm thick`;
    this.#slider.max = stack.count;
    const tick = ({ centre, asked }) => {
      const ordinal = stack.ordinal(stack.nearest(stack.depth(centre)));
      const element = h(asked ? "i.asked" : "i");
      element.style.top = `${(100 * (ordinal - 1)) / Math.max(stack.count - 1, 1)}%`;
      return element;
    };
    fill(this.#ticks, cases.map(tick));
  }

  /** `shown` lags behind `index` while a slice is on its way, and is null until one has come. */
  update({ stack, index, shown, look, isFused, view }, error, readings, isPreview) {
    const { name, width_hu, level_hu } = look.window;
    const ct = joined(name, `W ${Math.round(width_hu)}  L ${Math.round(level_hu)}`);
    const pet = `SUV 0–${Number(look.suvTop.toFixed(1))}`;
    const at = shown ?? index;
    this.#slider.value = stack.ordinal(index);
    this.#place.textContent = `Slice ${stack.ordinal(at)} / ${stack.count}\n${stack.location(at)}${isPreview ? "\nReduced image" : ""}`;
    this.#window.textContent = stack.modality === "PT" ? pet : ct;
    Object.assign(this.#uptake, { hidden: !isFused, textContent: pet });
    this.#uptake.style.setProperty("--colours", look.hotGradient);
    const mm = BARS_MM.findLast((each) => each * view.a <= LONGEST_BAR_PX) ?? BARS_MM[0];
    this.#scale.textContent = `${mm} mm`;
    this.#scale.style.setProperty("--length", `${mm * view.a}px`);
    this.#value.textContent = joined(...readings);
    const status = error ? sentence(error.message) : shown === index ? "" : "Loading…";
    if (status === this.#status.dataset.text) return;
    this.#status.dataset.text = status;
    fill(this.#status, status && h(error ? "p.error" : "p.late", status), error && this.#retry);
  }
}

export function seriesName({ number, modality, description, phase, phases }) {
  const kind = modality === "PT" ? "PET" : modality;
  return joined(`${kind} ${number}`.trim(), phases > 1 && `phase ${phase + 1} of ${phases}`, description);
}
