// The API's JSON, as far as typed scripts read it. /openapi.json describes every field.

/**
 * @typedef {{ text: string, source: string, scope: "lesion" | "study" }} Label
 *
 * @typedef {object} Case
 * @property {string} study
 * @property {string} series
 * @property {number} phase
 * @property {"lesion" | "study" | "slice"} kind
 * @property {number[] | null} box
 * @property {number[]} centre
 * @property {string} measure
 * @property {Record<string, string>} attributes
 * @property {Label | null} label
 *
 * @typedef {Case & { rank: number, case_code: string, age: number | null, label_redacted: boolean }} Hit
 *
 * @typedef {object} Study
 * @property {string} study
 * @property {string | null} case_code
 * @property {Record<string, string>} attributes
 * @property {Case[]} lesions
 * @property {Case | null} petct
 * @property {string | null} diagnosis
 *
 * @typedef {object} Delivery
 * @property {number} id
 * @property {"queued" | "stuck" | "sent" | "stopped" | "withheld" | "shadow"} state
 * @property {string} peer
 * @property {string} study
 * @property {string} queued
 * @property {string | null} sent
 * @property {string} cause
 */

export {};
