// What is drawn over a slice: outlines, HSM's partition, and the mark being drawn.

const COLOURS = { asked: "#3ce682", other: "#8fb4d9", draft: "#ffd75e", partition: "#5cc8ff" };
const LEVELS = [
  { width: 2, rim: 1 },
  { width: 1.25, rim: 0 },
  { width: 1, rim: 0, dash: [5, 4] },
];
const GAP_MM = 1.5; // between a lesion's box and its outline, as on the node's own pictures
const FOCUS_MM = 32;
const MAX_OUT_OF_PLANE_MM = 0.1;

/** Draws in CSS pixels. `view` takes flat mm there. */
export class Overlay {
  constructor(context, view) {
    this.context = context;
    this.view = view;
  }

  /** A case is `{ box, centre, asked, lines }`. Without a box, it is a focus on one slice. */
  outline(stack, index, { box, centre, asked, lines = [], outline, confirmed = true }) {
    if (outline && this.#drawOutline(stack, index, outline)) return;
    const extent = box ?? [...centre, ...centre];
    const section = stack.section(extent, index);
    if (!section) return;
    for (const { level, start, end } of lines) {
      this.#stroke([[start, end].map((p) => this.#at(stack.flat(p)))], COLOURS.partition, LEVELS[level]);
    }
    if (lines.length) return;
    const gap = (box ? GAP_MM : FOCUS_MM) * this.view.a;
    const [[left, top], [right, bottom]] = section.map((corner) => this.#at(corner));
    const arm = Math.max(Math.min(right - left, bottom - top) / 5 + gap / 2.5, 4);
    const corners = [[left - gap, arm], [right + gap, -arm]].flatMap(([x, dx]) =>
      [[top - gap, arm], [bottom + gap, -arm]].map(([y, dy]) => [[x + dx, y], [x, y], [x, y + dy]]),
    );
    this.#stroke(corners, asked ? COLOURS.asked : COLOURS.other, { width: asked ? 2 : 1.25, dash: confirmed ? [] : [2, 3] });
  }

  /** Draws the contours and mark lines on this slice. Returns whether the lesion has contours. */
  #drawOutline(stack, index, { contours, mark_lines }) {
    const isOnSlice = (path) => [path[0], path[path.length >> 1]].every((point) => Math.abs(stack.depth(point) - stack.depths[index]) < MAX_OUT_OF_PLANE_MM);
    const project = (path) => path.map((point) => this.#at(stack.flat(point)));
    this.#stroke(contours.filter(isOnSlice).map(project), COLOURS.asked, { width: 1.25, rim: 1 });
    const lines = mark_lines.filter((path) => path.length > 1 && isOnSlice(path));
    this.#stroke(lines.map(project), COLOURS.draft, { width: 1, rim: 1 });
    return contours.length > 0;
  }

  /** A draft is `{ shape, from, to }`, in flat mm. */
  draft({ shape, from, to }) {
    const [[x0, y0], [x1, y1]] = [this.#at(from), this.#at(to)];
    const [width, height] = [0, 1].map((axis) => Math.abs(to[axis] - from[axis]));
    if (!width && !height) return this.crosshair(to);
    const isBox = shape === "box";
    const path = isBox ? [[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]] : [[x0, y0], [x1, y1]];
    const size = (isBox ? [width, height] : [Math.hypot(width, height)]).map((mm) => mm.toFixed(1));
    this.#stroke([path], COLOURS.draft, { width: 1.5 });
    this.#write(`${size.join(" × ")} mm`, Math.max(x0, x1) + 10, Math.max(y0, y1));
  }

  crosshair(point) {
    const [x, y] = this.#at(point);
    const arm = ([dx, dy]) => [4, 13].map((away) => [x + dx * away, y + dy * away]);
    this.#stroke([[1, 0], [-1, 0], [0, 1], [0, -1]].map(arm), COLOURS.draft, { width: 1.5 });
  }

  #at([x, y]) {
    const point = this.view.transformPoint({ x, y });
    return [point.x, point.y];
  }

  /** A dark rim keeps a line visible on bone, and in a lung window. */
  #stroke(paths, colour, { width, rim = 2, dash = [] }) {
    const { context } = this;
    context.beginPath();
    for (const path of paths) path.forEach(([x, y], i) => context[i ? "lineTo" : "moveTo"](x, y));
    context.setLineDash(dash);
    for (const [strokeStyle, lineWidth] of [["#0009", width + rim], [colour, width]]) {
      Object.assign(context, { strokeStyle, lineWidth }).stroke();
    }
    context.setLineDash([]);
  }

  #write(text, x, y) {
    const pen = { font: `12px ${getComputedStyle(document.body).fontFamily}`, strokeStyle: "#000c", lineWidth: 3 };
    Object.assign(this.context, pen, { fillStyle: COLOURS.draft, lineJoin: "round" });
    this.context.strokeText(text, x, y);
    this.context.fillText(text, x, y);
  }
}
