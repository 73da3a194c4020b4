// Keeps measurements on the images until the reader deletes them.
// Stock OHIF clears all of them after a save, after a cancelled save, and for a second study.

/**
 * @typedef {object} Measurement
 * @property {string} uid
 * @property {string} referenceStudyUID
 * @property {string} referenceSeriesUID
 * @property {string} displaySetInstanceUID
 * @property {number[][]} [points] In patient mm.
 * @property {boolean} [isDirty] Whether it has changed since it was saved or loaded.
 *
 * @typedef {{ unsubscribe: () => void }} Subscription
 * @typedef {{ createdDisplaySetInstanceUIDs?: string[], isBackupSave?: boolean } | null} SaveResult
 * @typedef {(managers: any, context: any, event: any) => Promise<SaveResult>} SavePrompt
 */

/**
 * @param {any} services OHIF's services, by name.
 * @returns {Measurement[]}
 */
const getMeasurements = (services) => services.measurementService.getMeasurements();

/**
 * @param {any} services
 * @returns {boolean}
 */
export const hasUnsavedMeasurements = (services) =>
  getMeasurements(services).some((measurement) => measurement.isDirty);

/**
 * @param {any} services
 * @param {Measurement[]} measurements Those in a report that the node has stored.
 */
export function markMeasurementsSaved({ measurementService }, measurements) {
  for (const { uid } of measurements) measurementService.getMeasurement(uid).isDirty = false;
  measurementService.setIsMeasurementDeletedIndividually(false);
}

/**
 * Wrap the customization `measurement.promptSaveReport`. On a null result, OHIF's state machine
 * changes nothing. It gets the real result only to load another report over saved measurements.
 * @param {SavePrompt} promptSaveReport
 * @returns {SavePrompt}
 */
export const keepMeasurementsAfter = (promptSaveReport) => async (managers, context, event) => {
  // Each study in the panel has a button, but OHIF would save the study that was measured last.
  const trackedStudy = event.StudyInstanceUID ?? context.trackedStudy;
  const result = await promptSaveReport(managers, { ...context, trackedStudy }, event);
  const isLoadingReport = result?.createdDisplaySetInstanceUIDs && !result.isBackupSave;
  const { services } = managers.servicesManager;
  return isLoadingReport && !hasUnsavedMeasurements(services) ? result : null;
};

/**
 * Add the study and series of each new measurement to those in the measurements panel.
 * This subscription precedes OHIF's own, so OHIF never offers to discard another study's.
 * @param {any} services
 * @param {any} commandsManager
 * @returns {Subscription}
 */
export function trackEveryStudy(
  { measurementService, trackedMeasurementsService },
  commandsManager,
) {
  /** @param {{ measurement: Measurement }} event */
  function onAdded({ measurement }) {
    measurement.isDirty = true; // OHIF sets it only when a handle is dragged
    const { referenceStudyUID, referenceSeriesUID } = measurement;
    const isTracked = trackedMeasurementsService.getTrackedSeries().includes(referenceSeriesUID);
    commandsManager.run("restoreTrackedSeries", {
      StudyInstanceUID: referenceStudyUID,
      SeriesInstanceUIDs: isTracked ? [] : [referenceSeriesUID],
    });
  }
  return measurementService.subscribe(measurementService.EVENTS.MEASUREMENT_ADDED, onAdded);
}

/**
 * Scroll to the last measurement of a report that has been loaded. OHIF stays on its former slice.
 * @param {any} services
 * @returns {Subscription[]}
 */
export function showLoadedMeasurements(services) {
  const { measurementService, viewportGridService, cornerstoneViewportService } = services;
  /** @type {Measurement | null} */
  let loadedMeasurement = null;

  /** @param {Event} event */
  function onImageRendered(event) {
    const { viewportId } = /** @type {CustomEvent} */ (event).detail;
    const displaySetUids = viewportGridService.getDisplaySetsUIDsForViewport(viewportId);
    const viewport = cornerstoneViewportService.getCornerstoneViewport(viewportId);
    if (!loadedMeasurement?.points?.length || !viewport?.getImageData()) return;
    if (!displaySetUids?.includes(loadedMeasurement.displaySetInstanceUID)) return;
    viewport.jumpToWorld(loadedMeasurement.points[0]);
    loadedMeasurement = null;
  }

  /** @param {{ measurement: Measurement }} event */
  const onLoaded = ({ measurement }) => (loadedMeasurement = measurement);
  const controller = new AbortController();
  const options = { capture: true, signal: controller.signal };
  document.addEventListener("CORNERSTONE_IMAGE_RENDERED", onImageRendered, options);
  return [
    measurementService.subscribe(measurementService.EVENTS.RAW_MEASUREMENT_ADDED, onLoaded),
    { unsubscribe: () => controller.abort() },
  ];
}
