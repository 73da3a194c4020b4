// Draws a lesion's outline over a viewport. Like the frame, it is not a measurement.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MAX_OUT_OF_PLANE_MM = 0.2;

/**
 * Return an SVG of those `contours` that lie in the viewport's plane, or null if none does.
 * @param {any} viewport A Cornerstone viewport.
 * @param {number[][][]} contours Closed, in patient mm (LPS), each on one slice of the CT.
 * @returns {SVGElement | null}
 */
export function createOutlineOverlay(viewport, contours) {
  const { focalPoint, viewPlaneNormal } = viewport.getCamera();
  /** @param {number[]} point */
  const isInPlane = (point) =>
    Math.abs(point.reduce((sum, mm, i) => sum + (mm - focalPoint[i]) * viewPlaneNormal[i], 0)) <=
    MAX_OUT_OF_PLANE_MM;
  const visible = contours.filter((contour) => contour.every(isInPlane));
  if (!visible.length) return null;
  const overlay = document.createElementNS(SVG_NAMESPACE, "svg");
  overlay.classList.add("similar-outline");
  for (const contour of visible) {
    const polygon = document.createElementNS(SVG_NAMESPACE, "polygon");
    polygon.setAttribute("points", contour.map((mm) => viewport.worldToCanvas(mm)).join(" "));
    overlay.append(polygon);
  }
  return overlay;
}
