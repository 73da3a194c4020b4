import { field, h } from "../lib/dom.js";
import { buildLoginUrl } from "../lib/session-monitor.js";
import { sentence } from "../lib/words.js";

export function signInPage(cause, monitor, hasDirectory, keepsPage = false) {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const failure = h("p.error", { role: "alert" }, cause && sentence(cause));

  async function onsubmit(event) {
    event.preventDefault();
    try {
      await monitor.signIn(token.value);
    } catch (error) {
      failure.textContent = sentence(error.message);
      token.select();
    }
  }

  const nextPath = keepsPage ? "/login/done" : location.pathname + location.search + location.hash;
  const link = { href: buildLoginUrl(nextPath), target: keepsPage ? "_blank" : "" };
  const directoryLink = h("a.button.primary", link, "Sign in with your hospital account");
  const element = h(
    "form.sign-in",
    { onsubmit },
    h("h1", "Similar cases"),
    failure,
    hasDirectory && [directoryLink, h("p.separator", "or")],
    field("Token", token),
    hasDirectory ? h("button", "Use the token") : h("button.primary", "Sign in"),
    !hasDirectory &&
      h(
        "p.quiet",
        "Ask your PACS administrator for a token. On the node itself, ",
        h("code", "dicomnode console"),
        " prints a link that signs in.",
      ),
  );
  return { element, focus: () => (hasDirectory ? directoryLink : token).focus() };
}
