// Draws a frame around a case's lesion or PET focus. The frame is not a measurement.

const FOCUS_HALF_WIDTH_MM = 32; // as on the cards: a PET-CT case has a centre and no box
const AXES = [0, 1, 2];

/**
 * The fields of a query or hit from `/api/similar` that locate it, in patient mm (LPS).
 * @typedef {object} Case
 * @property {string} study
 * @property {string} series The CT.
 * @property {number[] | null} box x, y, z low, then high.
 * @property {number[]} centre
 */

/**
 * Return the case whose CT, or a PET in the same frame of reference, the viewport shows.
 * @param {any} services OHIF's services, by name.
 * @param {string} viewportId
 * @param {Case[]} cases
 * @returns {Case | undefined}
 */
export function findDisplayedCase({ displaySetService, viewportGridService }, viewportId, cases) {
  const [uid] = viewportGridService.getDisplaySetsUIDsForViewport(viewportId) ?? [];
  const image = uid && displaySetService.getDisplaySetByUID(uid)?.instance;
  return cases.find(({ study, series }) => {
    if (image?.StudyInstanceUID !== study) return false;
    if (image.SeriesInstanceUID === series) return true;
    const [ct] = displaySetService.getDisplaySetsForSeries(series);
    return (
      image.Modality === "PT" && image.FrameOfReferenceUID === ct?.instance.FrameOfReferenceUID
    );
  });
}

/**
 * @param {any} viewport A Cornerstone viewport.
 * @returns {number} Zero for a stack viewport.
 */
const getHalfSlabMm = (viewport) => (viewport.getSlabThickness?.() ?? 0) / 2;

/**
 * Scroll to the case's centre. A MIP stays, since moving its slab would clip the volume.
 * @param {any} viewport
 * @param {Case} displayedCase
 */
export function jumpToCase(viewport, { centre }) {
  if (getHalfSlabMm(viewport) < FOCUS_HALF_WIDTH_MM) viewport.jumpToWorld(centre);
}

/**
 * Return the frame's rectangle in CSS pixels, or null if the viewport's slab misses the case.
 * @param {any} viewport
 * @param {Case} displayedCase
 * @returns {{ left: number, top: number, width: number, height: number } | null}
 */
export function projectCase(viewport, { box, centre }) {
  const bounds =
    box ?? [-1, 1].flatMap((sign) => centre.map((mm) => mm + sign * FOCUS_HALF_WIDTH_MM));
  const corners = Array.from({ length: 8 }, (_, bits) =>
    AXES.map((axis) => bounds[axis + 3 * ((bits >> axis) & 1)]),
  );
  const { focalPoint, viewPlaneNormal } = viewport.getCamera();
  const depthsMm = corners.map((corner) =>
    corner.reduce((sum, mm, axis) => sum + (mm - focalPoint[axis]) * viewPlaneNormal[axis], 0),
  );
  const halfSlabMm = getHalfSlabMm(viewport);
  if (Math.min(...depthsMm) > halfSlabMm || Math.max(...depthsMm) < -halfSlabMm) return null;
  const [xs, ys] = [0, 1].map((axis) => corners.map((mm) => viewport.worldToCanvas(mm)[axis]));
  const [left, top] = [Math.min(...xs), Math.min(...ys)];
  return { left, top, width: Math.max(...xs) - left, height: Math.max(...ys) - top };
}
