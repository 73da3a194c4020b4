// A reading's view as JSON: window, tool, and each viewport's series, slice, pan and zoom.

/**
 * @typedef {object} ViewportView
 * @property {string} series
 * @property {number} phase
 * @property {number} depth Of the slice, in mm, since indices shift as more slices arrive.
 * @property {number[]} centre
 * @property {number | null} field Null if the image is fitted.
 *
 * @typedef {object} View
 * @property {Record<string, any>} look
 * @property {ViewportView} query
 * @property {ViewportView | null} hit
 * @property {number} resultsScrollTop
 */

const LOOK_FIELDS = ["window", "suvTop", "tool", "fused", "outlined", "linked"];

/**
 * @param {any} viewport
 * @returns {ViewportView}
 */
function captureViewport({ stack, index, centre, field, isFitted }) {
  return { series: stack.series, phase: stack.phase, depth: stack.depths[index], centre, field: isFitted ? null : field };
}

/**
 * @param {any} viewport
 * @param {any[]} stacks
 * @param {ViewportView | null} view
 */
function restoreViewport(viewport, stacks, view) {
  const stack = view && stacks.find((candidate) => candidate?.holds(view));
  if (!view || !stack) return;
  if (viewport.stack !== stack) viewport.show(stack);
  viewport.place({ index: stack.nearest(view.depth), centre: view.centre, field: view.field });
}

/**
 * @param {any} reading
 * @returns {View}
 */
export function captureView({ stage, panel }) {
  return {
    look: Object.fromEntries(LOOK_FIELDS.map((name) => [name, stage.look[name]])),
    query: captureViewport(stage.query),
    hit: stage.hit.stack && captureViewport(stage.hit),
    resultsScrollTop: panel.results.scrollTop,
  };
}

/**
 * @param {any} reading
 * @param {View} view
 */
export function restoreView({ stage, stacks, panel, toolbar }, view) {
  const { look } = stage;
  const preset = look.windows.find((/** @type {{ name: string }} */ { name }) => name === view.look.window.name);
  look.set({ ...view.look, window: preset ?? view.look.window });
  restoreViewport(stage.query, stacks, view.query);
  restoreViewport(stage.hit, [stage.hit.stack], view.hit);
  stage.markEndOfSeries();
  panel.results.scrollTop = view.resultsScrollTop;
  toolbar.refresh();
}
