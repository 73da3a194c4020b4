// Chromium allows 16 WebGL contexts in a process, which a tab shares with the tabs that it opens,
// and evicts the oldest beyond that. Cornerstone takes seven for each study and releases none.

/**
 * Make the next rendering engine use one context, and release that when the engine is destroyed.
 * Call it on entering a mode, and call the returned function on leaving it.
 * @param {any} cornerstone The `@cornerstonejs/core` module.
 * @param {any} cornerstoneViewportService
 * @returns {() => void}
 */
export function reserveWebGlContext(cornerstone, cornerstoneViewportService) {
  cornerstone.getConfiguration().rendering.webGlContextCount = 1;
  const { contextPool } = cornerstoneViewportService.getRenderingEngine();
  const [renderWindow] = contextPool?.getAllContexts() ?? []; // no pool for CPU rendering
  /** @type {HTMLCanvasElement | undefined} */
  const canvas = renderWindow?.getOpenGLRenderWindow().getCanvas();
  return () => canvas?.getContext("webgl2")?.getExtension("WEBGL_lose_context")?.loseContext();
}
