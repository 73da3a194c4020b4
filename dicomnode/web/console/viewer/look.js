// How images are shown and what the mouse does. Viewports share it, so that any two compare.

import { colours } from "./layer.js";

export class Look extends EventTarget {
  tool = "mark";
  fused = true;
  outlined = true;
  linked = true;
  showsDetections = false;

  /** `palette` is the node's own, from `/api/display`. */
  constructor(palette) {
    super();
    this.windows = palette.windows;
    this.window = palette.windows[0];
    this.suvTop = palette.suv_top;
    this.hot = colours(palette.hot);
    const stops = palette.hot.filter((_, i) => i % 17 === 0);
    this.hotGradient = stops.map(([r, g, b, a]) => `rgb(${r} ${g} ${b} / ${a / 255})`).join();
  }

  set(changes) {
    Object.assign(this, changes);
    this.dispatchEvent(new Event("change"));
  }

  toggle(name) {
    this.set({ [name]: !this[name] });
  }

  /** Takes the window that is named after a lesion's site, or else the first. */
  suit({ box, site }) {
    const named = box && this.windows.find(({ name }) => name.toLowerCase() === site);
    this.set({ window: named ?? this.windows[0] });
  }
}
