// The line above each image, which says whose it is.

import { session } from "../lib/api.js";
import { button, h } from "../lib/dom.js";
import { studyPath } from "../lib/route.js";
import { day, joined, patientName, sexAndAge } from "../lib/words.js";

function identity(study) {
  const { PatientID, StudyDate, AccessionNumber, StudyDescription } = study.attributes;
  const name = patientName(study.attributes);
  const details = joined(PatientID, sexAndAge(study), day(StudyDate), AccessionNumber, StudyDescription);
  return [h("strong", { title: name }, name), h("span.details", { title: details }, details)];
}

const labeller = (edit, key) => session.isAdministrator && button("Edit label", edit, { key });

export const queryHeading = (study, edit) => [
  h("span.whose", "This study"),
  identity(study),
  labeller(edit),
];

export const hitHeading = (hit, identities, edit, close) => [
  h("span.whose", `${hit.rank} · ${hit.same_patient ? "Same patient" : "Other patient"}`),
  identities.getStudy(hit.study)
    ? [
        identity(identities.getStudy(hit.study)),
        h("a", { href: `#${studyPath(hit.study)}`, title: "Open this study by itself" }, h("code", hit.case_code)),
      ]
    : [h("strong", `Case ${hit.case_code}`), h("span.details", sexAndAge(hit)), identities.createRevealButton(hit)],
  labeller(edit, "E"),
  button("×", close, { ariaLabel: "Close the similar case", key: "Esc" }),
];
