// DICOM values and labels, as people read them.

import PROVENANCES from "/label-wording.js";

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => capital(text).replace(/(?<![.?!])$/, ".");
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const count = (n, one, many = `${one}s`) => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;
export const provenance = (label) => PROVENANCES[label.source][label.scope];

/** Year first, which no country misreads. */
export const day = (value = "") => value.replace(/^(\d{4})(\d\d)(\d\d)$/, "$1-$2-$3");

export function patientName({ PatientName = "" }) {
  const spelling = PatientName.split("=").find((each) => /[^^]/.test(each)) ?? "";
  const [family, ...rest] = spelling.split("^");
  return [family, rest.filter(Boolean).join(" ")].filter(Boolean).join(", ") || "No name";
}

export const sexAndAge = ({ attributes, age }) =>
  [attributes.PatientSex, age !== null && `${age}\u00a0y`].filter(Boolean).join("\u00a0");

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** "in 20 seconds" or "3 minutes ago". */
export function fromNow(seconds) {
  const units = { day: 86400, hour: 3600, minute: 60, second: 1 };
  const [unit, size] = Object.entries(units).find(([, s]) => s === 1 || Math.abs(seconds) >= s);
  const format = new Intl.RelativeTimeFormat("en", { numeric: "auto" });
  return format.format(Math.round(seconds / size), unit);
}
