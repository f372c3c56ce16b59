// One message to a channel, with no model.
import { remember, sharedMap } from "../shared.js";
import { rpc, wasRefused } from "./rpc.js";

// The host's queue makes its last try twelve and a half minutes after the first.
const HOST_RETRIES_MS = 15 * 60_000;

/**
 * The host calls a message queued after almost any failure of the channel, but sends it again only if it never got a
 * connection. So that is a failure here too, and a retry of the key is turned away while the host's may still come.
 */
export async function send({ agent, text, channel, to, key, account, timeout }) {
  const queued = sharedMap("queued").get(key);
  if (Date.now() - queued?.at < HOST_RETRIES_MS) throw queued.error;
  const params = { agentId: agent, message: text, channel, to, accountId: account ?? undefined, idempotencyKey: key };
  try {
    return { message_id: (await rpc("send", params, timeout)).messageId ?? "" };
  } catch (error) {
    if (!(await wasRefused(error))) return { error: `was cut off (${error.message})`, kind: "unknown" };
    if (error.details?.code === "OUTBOUND_DELIVERY_QUEUED") remember(sharedMap("queued"), key, { at: Date.now(), error });
    throw error;
  }
}
