// Agent runs of our own, each in a session of its own and held to a list of tools and a number of calls.
import { createHash, randomUUID } from "node:crypto";
import { call } from "../programs.js";
import { isOurs, resolveRuntime, runOf } from "../runs.js";
import { hostConfig, report, shared, sharedMap } from "../shared.js";
import { rpc } from "./rpc.js";

// Tool Search's and Code Mode's own tools do nothing by themselves: each call they lead to is checked under its name.
const WRAPPERS = ["tool_call", "tool_search", "tool_describe", "wait"];
const MOST_MESSAGES = 1000;

/** A run that we are not waiting for, such as one that timed out or was resumed after a restart, may use none. */
const isolatedTools = (session) => sharedMap("isolated").get(session)?.tools ?? [];

/** The prompt hook's result. A runtime that takes the tool list as a run option rejects it from the hook. */
export const limitPromptTools = (session) =>
  sharedMap("isolated").get(session)?.method === "run_option" ? undefined : { toolsAllow: isolatedTools(session) };

export function guardIsolated({ toolName, toolKind, params }, ctx) {
  const { sessionKey } = ctx;
  if (!isOurs(sessionKey) || WRAPPERS.includes(toolName) || toolKind === "code_mode_exec") return undefined;
  if (!isolatedTools(sessionKey).includes(toolName)) return refusal(`This run may not use ${toolName}.`);
  const limits = sharedMap("isolated").get(sessionKey);
  if (++limits.calls <= limits.mostCalls) return limits.hookModule && runHook(limits, toolName, params, runOf(ctx).cwd);
  return refusal(`This run has used its ${limits.mostCalls} tool calls. Reply now, from what you have seen.`);
}

/** The module sees the call before it runs. Any error blocks the call. */
async function runHook({ hookModule, agent, key }, name, args, cwd) {
  const { text, is_error } = await call(agent, { hook: "before_tool_call", module: hookModule, key, name, args, cwd });
  return is_error ? refusal(text) : undefined;
}

const refusal = (blockReason) => ({ block: true, blockReason });

export function run(request, signal) {
  const running = sharedMap("isolated");
  const name = `clawback-${createHash("sha256").update(`${request.agent}:${request.key}`).digest("hex").slice(0, 24)}`;
  const session = `agent:${request.agent}:${name}`;
  if (!running.has(session)) {
    const limits = { tools: request.tools, calls: 0, mostCalls: request.most_calls ?? Infinity };
    running.set(session, Object.assign(limits, { hookModule: request.hook_module, agent: request.agent, key: request.key }));
    limits.outcome = runOnce(session, name, request, limits, signal).finally(() => running.delete(session));
    signal.addEventListener("abort", () => {
      if (!running.delete(session)) return;
      rpc("sessions.abort", { key: session }).catch((error) => report(`cannot abort a late run: ${error.message}`));
    });
  }
  return running.get(session).outcome;
}

/**
 * The host forgets an idempotency key within minutes, but the session shows for good that a key has run.
 * Not `runtime.subagent.run`: the host quotes such a task in the main conversation, which other senders share, and
 * refuses it once the plugin has been reloaded.
 */
async function runOnce(sessionKey, idempotencyKey, request, limits, signal) {
  const history = async () => (await rpc("sessions.get", { key: sessionKey, limit: MOST_MESSAGES })).messages ?? [];
  const earlier = await history();
  if (earlier.length) return outcomeOf(sessionKey, earlier);
  const runtime = await resolveRuntime(request.agent);
  limits.method = request.limit_methods[runtime.id];
  if (!limits.method) throw new Error(`tool limits cannot be enforced in the runtime "${runtime.id}", so no run started`);
  signal.throwIfAborted();
  const start = limits.method === "run_option" ? runEmbedded : runThroughGateway;
  const { status, error } = await start({ ...request, ...runtime, sessionKey, idempotencyKey }, signal);
  const outcome = outcomeOf(sessionKey, await history(), error);
  // Claude CLI and Codex store no assistant message for a failed model call, and an empty one is a failure too.
  const isProviderError = (outcome.kind === "unknown" || outcome.text === "") && status === "error" && limits.calls === 0;
  return isProviderError ? { error: error ?? "no cause given", kind: "provider" } : outcome;
}

async function runThroughGateway({ sessionKey, idempotencyKey, prompt, timeout }) {
  const { runId } = await rpc("agent", { sessionKey, message: prompt, deliver: false, idempotencyKey }, timeout);
  return rpc("agent.wait", { runId, timeoutMs: Math.ceil(timeout * 1000) }, timeout + 1);
}

/** The gateway's `agent` method takes no tool list. With one, Codex and Claude CLI get the host's tools only. */
async function runEmbedded({ agent: agentId, sessionKey, prompt, timeout, tools, provider, model }, abortSignal) {
  const { agent } = shared.api.runtime;
  const config = hostConfig();
  const entry = { sessionId: randomUUID(), updatedAt: Date.now() };
  const storePath = agent.session.resolveStorePath(config.session?.store, { agentId });
  const sessionTarget = { agentId, sessionKey, sessionId: entry.sessionId, storePath };
  await agent.session.upsertSessionEntry({ agentId, sessionKey, storePath, entry });
  const { formatSqliteSessionFileMarker } = await import("openclaw/plugin-sdk/session-store-runtime");
  const options = {
    agentId, sessionKey, sessionId: entry.sessionId, sessionTarget, config, prompt, provider, model, abortSignal,
    runId: entry.sessionId,
    workspaceDir: agent.resolveAgentWorkspaceDir(config, agentId),
    agentDir: agent.resolveAgentDir(config, agentId),
    timeoutMs: Math.ceil(timeout * 1000),
    trigger: "manual",
    cliBackendDispatch: "subscription-auth",
    sessionFile: formatSqliteSessionFileMarker(sessionTarget),
    toolsAllow: tools,
    disableTools: tools.length === 0,
    disableMessageTool: !tools.includes("message"),
    cleanupBundleMcpOnRunEnd: true,
  };
  const { runDetachedWebhookWork: detached } = await import("openclaw/plugin-sdk/webhook-request-guards");
  try {
    const { meta, payloads } = await detached(() => agent.runEmbeddedAgent(options));
    const error = meta.error?.message ?? payloads?.find((payload) => payload.isError)?.text;
    return { status: meta.aborted ? "timeout" : error ? "error" : "ok", error };
  } catch (error) {
    return { status: abortSignal.aborted ? "timeout" : "error", error: error.message };
  }
}

function outcomeOf(session, messages, fault) {
  const steps = messages.filter((message) => message.role === "assistant");
  const last = steps.at(-1);
  if (["stop", "length"].includes(last?.stopReason)) {
    const texts = last.content.filter((block) => block.type === "text").map((block) => block.text);
    return { text: texts.join("\n"), session, usage: usageOf(steps) };
  }
  const cause = last?.errorMessage ?? fault;
  const usedTools = messages.some((message) => message.role === "toolResult");
  if (last?.stopReason === "error" && !usedTools) {
    return { error: cause ?? "no cause given", kind: "provider", status: Number(last.errorCode) || null };
  }
  return { error: `did not finish${cause ? ` (${cause})` : ""}`, kind: "unknown" };
}

function usageOf(steps) {
  const total = (pick) => steps.reduce((sum, { usage }) => sum + (pick(usage ?? {}) || 0), 0);
  const input_tokens = total((u) => u.input) + total((u) => u.cacheRead) + total((u) => u.cacheWrite);
  if (!input_tokens) return undefined;
  return {
    input_tokens,
    output_tokens: total((u) => u.output),
    cost_usd: total((u) => u.cost?.total) || null,
  };
}
