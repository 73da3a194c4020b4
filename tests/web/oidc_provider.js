// A real OpenID provider for the tests: `node oidc_provider.js PORT REDIRECT_URI STATE_FILE`.
// The state file is read for every request, so a test changes accounts by rewriting it.

import { generateKeyPairSync, sign } from "node:crypto";
import { appendFileSync, readFileSync } from "node:fs";

import Provider from "oidc-provider";

/**
 * @typedef {object} State
 * @property {Record<string, object>} accounts Claims by subject.
 * @property {boolean} issues_refresh_tokens
 * @property {object | null} id_token_claims Replace those of each ID token, which is signed again.
 * @property {boolean} signs_with_unknown_key
 * @property {number | null} failure_status If set, the response to every request.
 */

const [port, redirectUri, stateFile] = process.argv.slice(2);
const LOGIN_PAGE = `<!doctype html><link rel="icon" href="data:,"><form method="get">
  <label>Account <input name="account"></label><button>Continue</button></form>`;

/** @returns {State} */
const readState = () => JSON.parse(readFileSync(stateFile, "utf8"));
const createKey = () => generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
const signingKey = createKey();

/**
 * @param {string} idToken
 * @param {State} state
 */
function alterIdToken(idToken, { id_token_claims, signs_with_unknown_key }) {
  const [header, payload] = idToken.split(".");
  const claims = {
    ...JSON.parse(Buffer.from(payload, "base64url").toString()),
    ...id_token_claims,
  };
  const content = `${header}.${Buffer.from(JSON.stringify(claims)).toString("base64url")}`;
  const key = signs_with_unknown_key ? createKey() : signingKey;
  return `${content}.${sign("sha256", Buffer.from(content), key).toString("base64url")}`;
}

const provider = new Provider(`http://localhost:${port}`, {
  clients: [
    {
      client_id: "dicomnode",
      client_secret: "the client's secret",
      redirect_uris: [redirectUri],
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  jwks: { keys: [signingKey.export({ format: "jwk" })] },
  cookies: { keys: ["cookie key"] },
  claims: { profile: ["preferred_username", "groups"] },
  pkce: { required: () => true },
  features: { devInteractions: { enabled: false } }, // their pages load fonts from another host
  renderError: (context, error) => void (context.body = error),
  issueRefreshToken: () => readState().issues_refresh_tokens,
  rotateRefreshToken: true,
  findAccount(_context, sub) {
    const claims = readState().accounts[sub];
    return claims ? { accountId: sub, claims: () => ({ ...claims, sub }) } : undefined;
  },
  async loadExistingGrant({ oidc }) {
    const grantId = oidc.session?.grantIdFor("dicomnode");
    if (grantId) return provider.Grant.find(grantId);
    const grant = new provider.Grant({ clientId: "dicomnode", accountId: oidc.session?.accountId });
    grant.addOIDCScope("openid profile");
    await grant.save();
    return grant;
  },
});

provider.use(async (context, next) => {
  const state = readState();
  if (state.failure_status) {
    context.status = state.failure_status;
  } else if (!context.path.startsWith("/interaction/")) {
    await next();
    const body = /** @type {Record<string, string> | undefined} */ (context.body);
    if (body?.id_token && (state.id_token_claims || state.signs_with_unknown_key)) {
      body.id_token = alterIdToken(body.id_token, state);
    }
    if (body?.access_token) appendFileSync(`${stateFile}.tokens`, `${JSON.stringify(body)}\n`);
  } else if (context.query.account === undefined) {
    context.body = LOGIN_PAGE;
  } else {
    const accountId = String(context.query.account);
    const result = accountId ? { login: { accountId } } : { error: "access_denied" };
    context.redirect(await provider.interactionResult(context.req, context.res, result));
  }
});

provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));
