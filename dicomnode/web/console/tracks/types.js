// The JSON of `/api/cases/{case}/track`, as far as the scripts read it.

/**
 * @typedef {{ series: string, phase: number, centre: number[] }} Location
 *
 * @typedef {object} LesionFields
 * @property {number} id
 * @property {string} study
 * @property {number[]} box
 * @property {string} measure
 * @property {{ volume_mm3: number, long_axis_mm: number } | null} measurements
 *
 * @typedef {Location & LesionFields} Lesion
 *
 * @typedef {object} PointFields
 * @property {string} date
 * @property {boolean} automatic
 * @property {object | null} change
 * @property {string} change_text
 *
 * @typedef {Lesion & PointFields} TrackPoint
 *
 * @typedef {object} OtherStudy
 * @property {string} study
 * @property {string | null} date
 * @property {string} status_text
 * @property {Location | null} location
 * @property {Lesion | null} match
 * @property {Lesion[]} lesions
 *
 * @typedef {object} Track
 * @property {number} id
 * @property {TrackPoint[]} points
 * @property {{ text: string, change_text: string, date: string, automatic: boolean } | null} prior
 * @property {OtherStudy[]} other_studies
 * @property {boolean} pending
 */

export {};
