// Marks: drawing them by keyboard, and having the node grow one into its lesion's box.

import { api } from "../lib/api.js";
import { bind } from "../lib/shortcuts.js";

const STEP_PX = 6;
const DIRECTIONS = [[-1, 0], [1, 0], [0, -1], [0, 1]];

/** Returns the part of an address that asks about the marked lesion. */
export async function growMark(viewport, { shape, from, to }, signal) {
  const { stack, shown } = viewport;
  const isPoint = from.every((mm, i) => mm === to[i]);
  const corners = shape === "box" ? [from, [to[0], from[1]], to, [from[0], to[1]]] : [from, to];
  const drawn = isPoint ? [from] : corners;
  const points = drawn.map((point) => viewport.pixelAt(point));
  const { box } = await api.post(stack.path(shown, "/grow"), { points }, signal);
  const format = (values) => values.map((mm) => Number(mm.toFixed(3))).join(",");
  const toPatient = ([x, y]) => stack.right.map((right, i) => x * right + y * stack.down[i] + stack.depths[shown] * stack.inward[i]);
  return { to: stack.series, phase: stack.phase, box: format(box), points: format(drawn.flatMap(toPatient)) };
}

export function markByKeyboard(viewport, marked, signal) {
  function steer(which) {
    const from = viewport.crosshair ?? viewport.centre;
    const stepMm = viewport.crosshair ? STEP_PX / viewport.view.a : 0;
    viewport.crosshair = from.map((mm, i) => mm + DIRECTIONS[which][i] * stepMm);
    if (viewport.draft?.isOpen) viewport.draft.to = viewport.crosshair;
    viewport.canvas.focus();
    viewport.redraw();
  }

  function begin() {
    const { crosshair: from, look } = viewport;
    if (from) viewport.draft = { shape: look.tool === "box" ? "box" : "line", from, to: from, isOpen: true };
  }

  function finish() {
    if (!viewport.crosshair || viewport.shown === null) return;
    if (!viewport.draft?.isOpen) begin();
    viewport.crosshair = null;
    marked(viewport.draft);
  }

  bind(signal, "Marking by keyboard", [
    ["Shift+← Shift+→ Shift+↑ Shift+↓", "Move the crosshair", steer],
    ["Space", "Begin a line or box there", begin],
    ["Enter", "Find cases like the one marked", finish],
  ]);
}
