// What the hanging protocols of a comparison need beyond OHIF's own.

export const PETCT_PROTOCOL_ID = "dicomnode.petct";
export const INITIAL_IMAGE_ATTRIBUTE = "dicomnode.initialImage";

/**
 * Return the index at which a series opens: that of the image in the URL, or else, for a PET or a
 * multi-frame CT, that of the slice nearest to its study's point in `similarCentres`.
 * @param {any} cornerstone The `@cornerstonejs/core` module.
 * @param {any} dataSource
 * @param {{ StudyInstanceUID: string, instances: any[] }} displaySet
 * @returns {{ index: number } | undefined}
 */
export function findInitialImage(cornerstone, dataSource, displaySet) {
  const { StudyInstanceUID, instances } = displaySet;
  /** @type {string[]} */
  const imageIds = dataSource.getImageIdsForDisplaySet(displaySet);
  /** @param {string} name */
  const getList = (name) => new URLSearchParams(location.search).get(name)?.split(",") ?? [];
  const imageUids = getList("initialSOPInstanceUID");
  const index = instances.findIndex((instance) => imageUids.includes(instance.SOPInstanceUID));
  if (index >= 0 && instances.length === imageIds.length) return { index };

  const offset = 3 * getList("StudyInstanceUIDs").indexOf(StudyInstanceUID);
  const centre = getList("similarCentres").slice(offset, offset + 3);
  if (!centre.length) return undefined;
  const distancesMm = imageIds.map((imageId) => {
    const plane = cornerstone.metaData.get("imagePlaneModule", imageId);
    const { rowCosines: u, columnCosines: v, imagePositionPatient: origin } = plane;
    const normal = [1, 2, 0].map((i) => u[i] * v[(i + 1) % 3] - u[(i + 1) % 3] * v[i]);
    return Math.abs(normal.reduce((sum, n, axis) => sum + n * (+centre[axis] - origin[axis]), 0));
  });
  return { index: distancesMm.indexOf(Math.min(...distancesMm)) };
}

/**
 * Return the protocol that compares two PET-CTs: a column for each study, CT above PET.
 * @param {string[]} seriesUids The query's CT, the hit's CT, the query's PET and the hit's PET.
 * @param {object} ctOptions Display set options for both CTs, such as `voi`.
 * @returns {object}
 */
export function createPetCtProtocol(seriesUids, ctOptions) {
  const selectors = seriesUids.map((uid) => {
    const rule = { attribute: "SeriesInstanceUID", constraint: { equals: uid }, required: true };
    return [uid, { seriesMatchingRules: [rule] }];
  });
  const viewports = seriesUids.map((uid, index) => ({
    viewportOptions: {
      viewportType: "stack",
      toolGroupId: "default",
      allowUnmatchedView: true,
      initialImageOptions: { custom: INITIAL_IMAGE_ATTRIBUTE },
      syncGroups: [{ type: "imageSlice", id: `column${index % 2}`, source: true, target: true }],
    },
    displaySets: [{ id: uid, options: index < 2 ? ctOptions : {} }],
  }));
  const viewportStructure = { layoutType: "grid", properties: { rows: 2, columns: 2 } };
  return {
    id: PETCT_PROTOCOL_ID,
    name: "Compare two PET-CTs",
    numberOfPriorsReferenced: 1,
    protocolMatchingRules: [],
    toolGroupIds: ["default"],
    displaySetSelectors: Object.fromEntries(selectors),
    stages: [{ id: "2x2", name: "2x2", viewportStructure, viewports }],
  };
}
