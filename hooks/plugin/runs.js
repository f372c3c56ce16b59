// Collects the facts about each run, which the host reports at different hooks. host/audience.py judges them.
import os from "node:os";
import path from "node:path";
import { rpc } from "./route/rpc.js";
import { hostConfig, remember, report, shared, sharedMap } from "./shared.js";

const SAME_RUN_MS = 60_000;
const RECENT_MESSAGE_COUNT = 20;

export const isOurs = (session) => /^agent:[^:]+:clawback-/.test(session ?? "");
export const agentOf = (ctx) => ctx.agentId ?? /^agent:([^:]+):/.exec(ctx.sessionKey ?? "")?.[1] ?? "main";
const speaker = (ctx) => JSON.stringify([ctx.sessionKey, ctx.channel, ctx.senderId]);

/** Keep the host's verdict on a sender, which a tool factory hears just before each prompt is built. */
export function noteOwner(ctx, senderIsOwner) {
  remember(sharedMap("owners"), speaker(ctx), senderIsOwner === true);
}

const findStoredVerdict = (ctx, messages = []) =>
  messages.findLast((it) => it.role === "user" && it.idempotencyKey === `${ctx.runId}:user`)?.__openclaw?.senderIsOwner;

/** A sandbox or an allow-list of tools keeps the host from calling our factory. Its own rule for channels then decides. */
async function isOwner(ctx, messages) {
  // Claude CLI calls the factory after the prompt is built, but has stored this run's own message by then.
  const verdict = findStoredVerdict(ctx, messages) ?? sharedMap("owners").get(speaker(ctx));
  sharedMap("owners").delete(speaker(ctx));
  if (runOf(ctx).trigger !== "user") return false;
  if (verdict === undefined && ctx.channel === "webchat") {
    // That rule does not cover webchat, whose message is in the transcript before the run starts.
    const stored = await rpc("sessions.get", { key: ctx.sessionKey, limit: RECENT_MESSAGE_COUNT });
    return findStoredVerdict(ctx, stored.messages) === true;
  }
  if (verdict !== undefined || !ctx.senderId) return verdict === true;
  const { resolveCommandAuthorization } = await import("openclaw/plugin-sdk/command-auth-native");
  const message = { Provider: ctx.channel, AccountId: ctx.accountId, SenderId: ctx.senderId };
  return resolveCommandAuthorization({ ctx: message, cfg: hostConfig(), commandAuthorized: false }).senderIsOwner;
}

/** A group can be routed into the main session, and then its key does not show what it is. */
export function noteChat({ context }) {
  if (context.isGroup) remember(sharedMap("groups"), `:${context.conversationId}:`, true);
}

/** Whether `chatId`, with or without its channel's prefix, identifies a group that has sent a message. */
export const isKnownGroup = (chatId) => [...sharedMap("groups").keys()].some((it) => it.includes(`:${chatId}:`));

function triggerOf({ trigger, inputProvenance, senderId }, isSpawned) {
  const origin = inputProvenance?.kind ?? "external_user";
  if (trigger === "cron") return "cron";
  if (origin === "inter_session" || (isSpawned && !senderId)) return "subagent";
  return trigger === "user" && origin === "external_user" ? "user" : "heartbeat";
}

function begin(ctx) {
  return {
    id: ctx.runId,
    agent: agentOf(ctx),
    session: ctx.sessionKey ?? "",
    trigger: triggerOf(ctx),
    owner: false, // until the prompt is built
    unresolved: true, // until `collectFacts` succeeds
    group: isKnownGroup(ctx.chatId),
    chatId: ctx.chatId,
    sender: ctx.senderId,
    channel: ctx.channel,
    cwd: ctx.workspaceDir,
    progress: new Map(), // by call id
    resultHooks: new Map(), // by call id: the hook that reported its result first
    pendingTexts: [], // promises of the programs' answers that no result has carried yet
  };
}

/** The directory in which `agents.*.cwd` makes the agent's tools run. The prompt hook reports only the workspace. */
function getConfiguredCwd({ agent, trigger }) {
  if (trigger === "cron") return undefined; // an isolated job runs in the workspace
  const { entries, defaults } = hostConfig().agents ?? {};
  const cwd = entries?.[agent]?.cwd?.trim() || defaults?.cwd?.trim();
  const home = (process.env.OPENCLAW_HOME?.trim() || "~").replace(/^~/, os.homedir);
  return cwd ? path.resolve(cwd.replace(/^~(?=\/|$)/, () => home)) : undefined;
}

/** Fill in the facts of `run` from the context of its first prompt. A failed lookup leaves it `unresolved`. */
export async function collectFacts(run, ctx, messages) {
  Object.assign(run, begin(ctx));
  try {
    const entry = shared.api.runtime.agent.session.getSessionEntry({ agentId: run.agent, sessionKey: run.session });
    run.trigger = triggerOf(ctx, Boolean(entry?.spawnedBy));
    run.cwd = entry?.spawnedCwd ?? getConfiguredCwd(run) ?? run.cwd;
    run.threadId = run.trigger === "user" ? entry?.delivery?.context?.threadId?.toString() : undefined;
    run.isRestarted = isRestarted(run.session, entry);
    run.owner = await isOwner(ctx, messages);
    run.group ||= Boolean(ctx.chatId) && entry?.groupId === ctx.chatId;
    run.webhook = Boolean(entry?.hookExternalContentSource) || ctx.inputProvenance?.sourceTool === "hook";
    const parents = run.trigger === "subagent" ? findParents(run, entry?.spawnedBy, ctx.inputProvenance) : [];
    // Only a user's turn is fully described without its session entry.
    if (parents.includes(undefined) || (!entry && run.trigger !== "user")) return;
    run.ancestors = [...new Set(parents.flatMap((it) => [...(it.ancestors ?? []), it]))];
    // A run that reports to its parent's chat has no recipient of its own.
    if (run.trigger !== "user" && !parents.some((it) => it.chatId === run.chatId)) {
      run.delivery = { channel: ctx.channel, to: ctx.chatId, mode: await getDeliveryMode(run, ctx) };
      run.owners = (hostConfig().commands?.ownerAllowFrom ?? []).map(String);
    }
    run.unresolved = false;
  } catch (error) {
    report(`cannot look up a run's origin, so it gets nothing private: ${error.message}`);
  }
}

/** The host's id of the runtime that runs a model, by default the agent's own. */
export async function resolveRuntime(agentId, { modelProviderId, modelId, sessionKey } = {}) {
  const cfg = hostConfig();
  const { provider, model } = modelId
    ? { provider: modelProviderId, model: modelId }
    : shared.api.runtime.modelConfig.resolveDefaultModelForAgent({ cfg, agentId });
  const { resolveEffectiveAgentRuntime } = await import("openclaw/plugin-sdk/command-auth-native");
  const sessionEntry = sessionKey && shared.api.runtime.agent.session.getSessionEntry({ agentId, sessionKey });
  const id = resolveEffectiveAgentRuntime({ cfg, agentId, sessionKey, sessionEntry, provider, modelId: model });
  return { id, provider, model };
}

/** Whether the session was reset since its last prompt. Most runtimes have history by then, such as `/new` itself. */
function isRestarted(session, entry) {
  const previous = sharedMap("sessionStarts").get(session);
  return previous !== remember(sharedMap("sessionStarts"), session, entry?.sessionStartedAt) && previous !== undefined;
}

/** Keep the host's progress reports on a tool call. Only they have a Codex command's exit code and directory. */
export function noteProgress({ stream, runId, data }) {
  const run = stream === "tool" && data?.commandBearing && sharedMap("runs").get(runId);
  if (!run || !["start", "result"].includes(data.phase)) return;
  remember(run.progress, data.toolCallId, { ...run.progress.get(data.toolCallId), ...data });
}

async function getDeliveryMode({ trigger, webhook, session }, { jobId }) {
  if (trigger !== "cron" || webhook) return undefined;
  const jobs = await shared.getCron().list({ includeDisabled: true });
  return jobs.find(({ id }) => id === jobId || session.split(":").includes(id))?.delivery?.mode;
}

// A job's run appends `:run:ID` to its session's key.
const findRunInSession = (key) => latestRun((it) => it.session === key || it.session.startsWith(`${key}:run:`));

/** The host fires this during the parent's tool call, so the latest run in the requester's session is the parent. */
export function noteSpawn(_event, { childSessionKey, requesterSessionKey }) {
  remember(sharedMap("parents"), childSessionKey, findRunInSession(requesterSessionKey));
}

/** Return the runs that spawned `run` and that sent its input, with undefined for each one that is not known. */
function findParents(run, spawnedBy, inputProvenance) {
  const parents = inputProvenance?.kind === "inter_session" ? [findRunInSession(inputProvenance.sourceSessionKey)] : [];
  if (!spawnedBy) return parents;
  // A child can build its prompt before `noteSpawn`, while the parent's call is still in progress.
  const requester = findRunInSession(spawnedBy);
  return [...parents, sharedMap("parents").get(run.session) ?? (requester?.isSpawning ? requester : undefined)];
}

/** The run that an event belongs to. One whose start we missed is nobody's. */
export function runOf(ctx) {
  const runs = sharedMap("runs");
  const known = runs.get(ctx.runId);
  // The host may end a run and retry it at once under the same id. A job can also reuse an id much later.
  const run = known && !(Date.now() - known.endedAt > SAME_RUN_MS) ? known : begin(ctx);
  run.endedAt = undefined;
  return ctx.runId ? remember(runs, ctx.runId, run) : run;
}

export const latestRun = (wanted) => [...sharedMap("runs").values()].findLast(wanted);

const getFacts = ({ session, owner, trigger, group, webhook, delivery, owners, unresolved }) => ({
  session, owner, trigger, group, webhook, delivery, owners, unresolved,
});

/** What every request says about its run. */
export function about(run) {
  const { id, sender, channel, cwd, ancestors } = run;
  return { run: id, ...getFacts(run), parents: ancestors?.map(getFacts), sender, channel, cwd };
}
