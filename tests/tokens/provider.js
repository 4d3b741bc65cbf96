// A real OAuth 2.0 issuer on loopback: node provider.js PORT LIFETIME SECRET. It prints each token's audience.
import { generateKeyPairSync } from "node:crypto";
import Provider from "oidc-provider";

const [port, lifetime, secret] = process.argv.slice(2);
const key = generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey.export({ format: "jwk" });
const client = (id) => ({
  client_id: id,
  client_secret: secret,
  grant_types: ["client_credentials"],
  id_token_signed_response_alg: "ES256",
  redirect_uris: [],
  response_types: [],
});
// The client `reader` is not allowed the scopes that write.
const scope = (id) => "compute.read" + (id === "reader" ? "" : " compute.create compute.modify compute.cancel");

const provider = new Provider(`http://127.0.0.1:${port}`, {
  jwks: { keys: [key] },
  clients: [client("broker"), client("reader")],
  ttl: { ClientCredentials: Number(lifetime) },
  extraTokenClaims: () => ({ "wlcg.ver": "1.0" }),
  features: {
    devInteractions: { enabled: false },
    clientCredentials: { enabled: true },
    resourceIndicators: {
      enabled: true,
      defaultResource: (context) => `urn:aud:${context.oidc.body.audience}`,
      getResourceServerInfo: (_, resource, { clientId }) => ({
        scope: scope(clientId),
        audience: resource.replace("urn:aud:", ""),
        accessTokenFormat: "jwt",
        jwt: { sign: { alg: "ES256" } },
      }),
    },
  },
});
provider.on("grant.success", (context) => console.log(`granted ${context.oidc.body.audience}`));
provider.listen(Number(port), "127.0.0.1", () => console.log("listening"));
