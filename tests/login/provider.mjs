// The certified oidc-provider, with its own login pages: node provider.mjs MODULES URL CERT KEY TTL
// Every name is an account in the group "developers", but for "guest". The ID tokens of
// "alice" last TTL seconds. Each grant is logged.
import { generateKeyPairSync } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";

const [modules, issuer, cert, key, seconds] = process.argv.slice(2);
const { Provider } = await import(`${modules}/oidc-provider/lib/index.js`);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "kubernetes",
      application_type: "native",
      token_endpoint_auth_method: "none",
      redirect_uris: ["http://127.0.0.1/callback"],
      grant_types: [
        "authorization_code",
        "refresh_token",
        "urn:ietf:params:oauth:grant-type:device_code",
      ],
    },
  ],
  jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid: "first" }] },
  claims: { openid: ["sub"], email: ["email"], groups: ["groups"] },
  conformIdTokenClaims: false,
  features: { deviceFlow: { enabled: true }, revocation: { enabled: true } },
  rotateRefreshToken: true,
  ttl: { IdToken: (ctx) => (ctx.oidc.account.accountId === "alice" ? Number(seconds) : 3600) },
  findAccount: (_, name) => ({
    accountId: name,
    claims: () => ({
      sub: name,
      email: `${name}@example.com`,
      groups: name === "guest" ? [] : ["developers"],
    }),
  }),
});
provider.on("grant.success", (ctx) => console.log("granted", ctx.oidc.params.grant_type));
provider.on("grant.error", (_, error) => console.log("refused", error.error_detail ?? error.error));
provider.on("grant.revoked", () => console.log("revoked"));

const tls = { cert: readFileSync(cert), key: readFileSync(key) };
createServer(tls, provider.callback()).listen(new URL(issuer).port);
