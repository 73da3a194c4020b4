// Sends an answer's cards and key object to a PACS.

import { api } from "../lib/api.js";
import { formDialog } from "../lib/dialog.js";
import { field, h, select } from "../lib/dom.js";
import { notify } from "../lib/notices.js";
import { count, patientName } from "../lib/words.js";
import { describeEarlierDelivery } from "./deliveries.js";

export async function sendAnswer(answer, onSent) {
  const path = `answers/${answer.answer_kos}`;
  const [peers, deliveries] = await Promise.all([api.get("destinations"), api.get(`${path}/deliveries`)]);
  if (document.querySelector("dialog[open]")) return;
  if (!peers.length) throw new Error("there is no PACS to send to: an administrator lists one under [peers]");
  const peer = select(peers.map((title) => [title, title]), { onchange: showEarlierDelivery });
  const earlier = h("p.caution");
  const again = h("input", { type: "checkbox" });
  const againField = h("label.check", again, "Send it again all the same");

  function showEarlierDelivery() {
    const delivery = deliveries.find((each) => each.peer === peer.value);
    Object.assign(earlier, { hidden: !delivery, textContent: delivery ? describeEarlierDelivery(delivery) : "" });
    againField.hidden = !delivery?.sent;
    again.checked = false;
  }

  showEarlierDelivery();
  const what =
    `This files a summary image, ${count(answer.hits.length, "card")} and one key object in the study of ` +
    `${patientName(answer.query.attributes)}.` +
    (answer.prior ? ` The summary shows the prior of ${answer.prior.date}.` : "") +
    (answer.hits.length ? " They show other patients' images and labels, but not who they are." : "");
  formDialog("Send to PACS", [h("p", what), field("Destination", peer), earlier, againField], "Send", async () => {
    const receipt = await api.post(`${path}/send`, { peer: peer.value, again: again.checked });
    if (receipt.is_repeat) notify(`${describeEarlierDelivery(receipt)} It was not sent again.`);
    onSent();
  });
}
