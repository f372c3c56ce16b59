// A host small enough to test faults on: it registers the plugin twice, and then obeys one JSON line per line.
import { register } from "node:module";
import path from "node:path";
import readline from "node:readline";

const [rootDir, stateDir, workspaceDir = stateDir] = process.argv.slice(2);
const { default: plugin } = await import(path.join(rootDir, "index.js"));
const log = [];
const hooks = {};
const guards = [];
const ignore = () => {};

// An isolated run calls each tool that its prompt names, and replies with what became of the calls.
const sessions = {};
const getSessionEntry = ({ sessionKey }) => entries[sessionKey] ?? {};
const entries = {};
const commands = {};
const agents = {};
let sends = 0;
globalThis.runtimeId = "openclaw";
globalThis.gatewayMethods = {
  "sessions.get": ({ key }) => ({ messages: sessions[key] ?? [] }),
  "agent.wait": () => ({}),
  // A send on the channel `recorded` is logged. Any other fails, with its text as the host's code for the cause.
  send({ message, channel, to }) {
    if (channel === "recorded") return { messageId: String(log.push(`sent to ${to}: ${message}`)) };
    throw Object.assign(new Error(`try ${++sends}`), { details: { code: message } });
  },
  agent({ sessionKey, message }) {
    const calls = message.split(" ").map((toolName) => guards.at(-1)({ toolName }, { sessionKey }));
    const text = calls.map((verdict) => verdict?.blockReason ?? "ran").join("\n");
    sessions[sessionKey] = [{ role: "assistant", stopReason: "stop", content: [{ type: "text", text }] }];
    return { runId: sessionKey };
  },
};
const asModule = (source) => `data:text/javascript,${encodeURIComponent(source)}`;
const sdk = asModule(`
  export const callGatewayFromCli = (method, _, params) => gatewayMethods[method](params);
  export const resolveEffectiveAgentRuntime = () => globalThis.runtimeId;
  export const isGatewayClientRequestError = (error) => "details" in error;
`);
register(
  asModule(`export const resolve = (name, context, next) => next(name.startsWith("openclaw/") ? "${sdk}" : name, context);`),
);

for (const registrationMode of ["full", "discovery"]) {
  for (const name of Object.keys(hooks)) if (name !== "start" && name !== "stop") delete hooks[name];
  plugin.register({
    rootDir,
    registrationMode,
    version: "1",
    logger: { info: (line) => log.push(line), warn: (line) => log.push(line) },
    runtime: {
      version: "0",
      state: { resolveStateDir: () => stateDir },
      config: { current: () => ({ agents, commands, plugins: { entries: { clawback: { hooks: { allowConversationAccess: true } } } } }) },
      events: { onAgentEvent: (listener) => void (hooks.agent_event = listener) },
      modelConfig: { resolveDefaultModelForAgent: () => ({ provider: "mock", model: "scripted" }) },
      agent: { resolveAgentWorkspaceDir: () => workspaceDir, session: { getSessionEntry } },
    },
    on: (name, handler, options) => (options?.priority ? guards.push(handler) : (hooks[name] ??= handler)),
    registerAgentToolResultMiddleware: (handler) => (hooks.tool_result = handler),
    registerService: ({ start, stop }) => registrationMode === "full" && Object.assign(hooks, { start, stop }),
    registerHook: ignore,
    registerHttpRoute: ignore,
    registerTool: ignore,
    registerCommand: ignore,
  });
}

hooks.set_runtime = ({ id }) => void (globalThis.runtimeId = id);
hooks.set_agents = (updates) => void Object.assign(agents, updates);
hooks.restore_result = async ({ event, session, completion }, ctx) => {
  const { shared, sharedMap } = await import(path.join(rootDir, "shared.js"));
  const { restoreResult } = await import(path.join(rootDir, "large_results.js"));
  if (session) sharedMap("processes").set(`${ctx.runId}:${event.toolCallId}`, session);
  shared.drainDiagnostics = () => sharedMap("completions").set(`${ctx.sessionKey}:${event.args.command.length}`, completion);
  return restoreResult(event, ctx);
};
hooks.set_entries = (updates) => void Object.assign(entries, updates);
hooks.set_owners = ({ owners }) => void (commands.ownerAllowFrom = owners);
hooks.shorten_long_timers = () => {
  const { setTimeout } = globalThis;
  globalThis.setTimeout = (callback, delay) => setTimeout(callback, delay >= 10_000 ? delay / 100 : delay);
};
hooks.start_owner_run = async (_, ctx) => {
  const { collectFacts, noteOwner, runOf } = await import(path.join(rootDir, "runs.js"));
  noteOwner(ctx, true);
  await collectFacts(runOf(ctx), ctx, []);
};
hooks.stall_during_call = async ({ milliseconds, ...event }, ctx) => {
  await new Promise(setImmediate); // the next phase after a stall here is that of the timers
  const result = hooks.before_tool_call(event, ctx);
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds);
  return result;
};
hooks.pass_time = ({ minutes }) => {
  const { now } = Date;
  Date.now = () => now() + minutes * 60_000;
};

for await (const line of readline.createInterface({ input: process.stdin })) {
  const [name, event, ctx] = JSON.parse(line);
  console.log(JSON.stringify({ result: (await hooks[name](event, ctx)) ?? null, log }));
}
