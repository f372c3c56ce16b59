// What a program can ask of the host. lib/clawback/host/gateway.py is the other end.
import { refreshOfferedTools } from "../programs.js";
import { resolveRuntime } from "../runs.js";
import { hostConfig, shared } from "../shared.js";
import { complete } from "./complete.js";
import { inject, withdraw } from "./injections.js";
import { run } from "./isolated.js";
import { rpc } from "./rpc.js";
import { send } from "./send.js";

function promptsReachable() {
  const hooks = hostConfig().plugins?.entries?.clawback?.hooks;
  return hooks?.allowConversationAccess === true && hooks.allowPromptInjection !== false;
}

function ping() {
  const { version, runtime } = shared.api;
  return { version, host_version: runtime.version, conversation_access: promptsReachable() };
}

function injectIfReachable(fields) {
  if (!promptsReachable()) throw new Error("the host's config keeps the plugin from prompts. Run `clawback install`");
  const receipt = inject(fields);
  refreshOfferedTools(fields.agent); // a note can tell the agent to use one
  return receipt;
}

const addJob = ({ job, timeout }) => rpc("cron.add", job, timeout);
const removeJob = ({ id, timeout }) => rpc("cron.remove", { id }, timeout);

export const OPERATIONS = { ping, runtime: ({ agent }) => resolveRuntime(agent), complete, run, inject: injectIfReachable, withdraw, send, add_job: addJob, remove_job: removeJob };
