// The viewer's controls, and the keys that do the same.

import { button, fill, h, select } from "../lib/dom.js";
import { bind } from "../lib/shortcuts.js";
import { count, joined } from "../lib/words.js";
import { seriesName } from "../viewer/captions.js";

const TOOLS = [
  ["mark", "Mark", "M", "Click a lesion, or draw a line across it"],
  ["box", "Box", "B", "Draw a box around a lesion"],
  ["window", "Window", "W", "Drag to change the window"],
  ["pan", "Pan", "P", "Drag to move the image"],
];
const SUV_TOPS = [2.5, 5, 10, 15, 25, 50];
const PAGE_SLICES = 10;
const ZOOM_STEP = 1.25;

/** `list(stacks)` gives it the study's series, and `refresh()` says that the stage has changed. */
export function toolbar(stage, signal) {
  const { look, query } = stage;
  let stacks = [];
  const states = new Map(); // what says that a button is pressed
  const pressable = (text, isPressed, onclick, properties) => {
    const element = button(text, onclick, properties);
    states.set(element, isPressed);
    return element;
  };
  const toggle = (text, name, key, title) =>
    pressable(text, () => look[name], () => look.toggle(name), { key, title });
  const group = (name, items) => h("div.group", { role: "group", ariaLabel: name }, items);

  function showSeries(stack) {
    const { stack: before, index, centre, field, isFitted } = query;
    query.show(stack, stack.nearest(stack.depth(before.positions[index])));
    const isSamePlane = `${before.sides}` === `${stack.sides}`;
    if (!isFitted && isSamePlane) query.place({ centre, field }); // to compare phases, or PET and CT
    refresh();
  }

  function list(all, detectionCount) {
    detections.hidden = !detectionCount;
    stacks = all;
    const name = (stack) => joined(seriesName(stack), count(stack.count, "slice"));
    fill(series, stacks.map((stack, value) => h("option", { value }, name(stack))));
  }

  const series = select([], { ariaLabel: "Series", onchange: () => showSeries(stacks[series.value]) });
  const tools = TOOLS.map(([tool, text, key, title]) =>
    pressable(text, () => look.tool === tool, () => look.set({ tool }), { key, title }),
  );
  const windows = look.windows.map((window, i) =>
    pressable(window.name, () => look.window === window, () => look.set({ window }), { key: `${i + 1}` }),
  );
  const suvTop = select(
    SUV_TOPS.map((top) => [top, `SUV 0–${top}`]),
    { ariaLabel: "PET scale", onchange: () => look.set({ suvTop: Number(suvTop.value) }) },
  );
  const fusion = toggle("PET", "fused", "F", "Lay the PET over the CT");
  const link = toggle("Link", "linked", "L", "Scroll, pan and zoom both together");
  const outlines = toggle("Outlines", "outlined", "O", "Show the outlines");
  const detections = toggle("Detections", "showsDetections", "D", "Show the unconfirmed detections");
  const fit = button("Fit", () => stage.fit(), { key: "0", title: "Show the whole slice" });

  function refresh() {
    for (const [element, isPressed] of states) element.ariaPressed = isPressed();
    series.value = stacks.indexOf(query.stack);
    suvTop.value = look.suvTop;
    fusion.hidden = ![query, stage.hit].some((viewport) => viewport.stack?.pet_series);
    suvTop.hidden = fusion.hidden && query.stack.modality !== "PT";
    link.hidden = !stage.isComparing;
  }

  const sign = (which) => (which ? 1 : -1);
  const scroll = (slices) => (which) => stage.active.scroll(sign(which) * slices);
  bind(signal, "Images", [
    ["↑ ↓", "Previous or next slice", scroll(1)],
    ["PageUp PageDown", `${PAGE_SLICES} slices`, scroll(PAGE_SLICES)],
    ["Home End", "First or last slice", scroll(Infinity)],
    ["← →", "Previous or next series", (which) =>
      showSeries(stacks.at((stacks.indexOf(query.stack) + sign(which)) % stacks.length))],
    [windows.map((_, i) => i + 1).join(" "), "Window presets", (i) => windows[i].click()],
    ["- +", "Zoom", (which) => stage.active.zoom(ZOOM_STEP ** sign(which), stage.active.crosshair ?? undefined)],
    ["0", "Show the whole slice", () => stage.fit()],
    ["F", "PET fusion on or off", () => fusion.click()],
    ["O", "Outlines on or off", () => outlines.click()],
    ["D", "Unconfirmed detections on or off", () => detections.hidden || detections.click()],
    ["L", "Link or unlink the two images", () => link.click()],
    [TOOLS.map(([, , key]) => key).join(" "), "Mark, box, window or pan", (i) => tools[i].click()],
  ]);
  bind(signal, "Mouse", [
    ["Wheel", "Scroll the slices"],
    ["Ctrl + wheel", "Zoom"],
    ["Right drag", "Window: width across, level up and down"],
    ["Middle or Shift drag", "Pan"],
  ]);
  look.addEventListener("change", refresh);
  const element = h(
    "div.toolbar",
    series,
    group("Tool", tools),
    group("Window preset", windows),
    group("Display", [fusion, outlines, detections, link, fit]),
    suvTop,
  );
  return { element, list, refresh };
}
