// A lesion's volume over time. The axis starts at zero, so that noise does not look like growth.

/** @import { Track } from "./types.js" */

const [WIDTH_PX, HEIGHT_PX] = [320, 96];
const PLOT = { left: 58, right: WIDTH_PX - 10, top: 8, bottom: HEIGHT_PX - 18 };
const AXIS_STEPS = [1, 1.5, 2, 3, 4, 5, 6, 8, 10];

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {...(Element | string)} children
 */
function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
  element.append(...children);
  return element;
}

/** @param {number} volumeMm3 */
function roundUpVolume(volumeMm3) {
  const magnitude = 10 ** Math.floor(Math.log10(volumeMm3));
  return magnitude * (AXIS_STEPS.find((step) => step * magnitude >= volumeMm3) ?? 10);
}

/**
 * Returns null unless two dates have a volume. An automatic match is hollow, and no line joins two
 * volumes that are not comparable.
 * @param {Track} track
 */
export function createGrowthCurve({ id, points }) {
  const samples = points.flatMap((point) =>
    point.measurements ? [{ ...point, timeMs: Date.parse(point.date), volumeMm3: point.measurements.volume_mm3 }] : [],
  );
  const [first, last] = [samples[0], samples[samples.length - 1]];
  if (!first || first.date === last.date) return null;
  const maxMm3 = roundUpVolume(Math.max(...samples.map(({ volumeMm3 }) => volumeMm3)));
  const { left, right, top, bottom } = PLOT;
  const positions = samples.map(({ timeMs, volumeMm3 }) => [
    left + 8 + ((right - left - 8) * (timeMs - first.timeMs)) / (last.timeMs - first.timeMs),
    bottom - ((bottom - top) * volumeMm3) / maxMm3,
  ]);
  const path = samples.map(({ change }, index) => `${index && change ? "L" : "M"}${positions[index]}`);
  const markers = samples.map((sample, index) => {
    const [cx, cy] = positions[index];
    const className = sample.id === id ? "current" : sample.automatic ? "automatic" : "";
    const title = createSvgElement("title", {}, `${sample.date}: ${sample.measure}`);
    return createSvgElement("circle", { cx, cy, r: 4, class: className }, title);
  });
  /** @type {(text: string, x: number, y: number, anchor: string) => Element} */
  const createLabel = (text, x, y, anchor) => createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  return createSvgElement(
    "svg",
    { class: "growth-curve", viewBox: `0 0 ${WIDTH_PX} ${HEIGHT_PX}`, role: "img", "aria-label": "Growth curve: volume by date" },
    createSvgElement("path", { class: "axes", d: `M${right},${top}H${left}V${bottom}H${right}` }),
    createLabel(maxMm3 < 1000 ? `${maxMm3} mm³` : `${maxMm3 / 1000} mL`, left - 5, top + 4, "end"),
    createLabel("0", left - 5, bottom + 3, "end"),
    createLabel(first.date, left, HEIGHT_PX - 3, "start"),
    createLabel(last.date, right, HEIGHT_PX - 3, "end"),
    createSvgElement("path", { class: "curve", d: path.join("") }),
    ...markers,
  );
}
