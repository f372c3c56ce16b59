// Restores the end of a large `exec` result. While any tool-result middleware is registered, the host keeps only the
// first 100,000 characters of a result and drops `details` over 100 KB, before a handler runs. No other hook can add
// text to a result. The exit status is also in a diagnostic event, but no public event has the last lines, so they are
// read from the host's record of the process.
import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import { remember, report, shared, sharedMap } from "./shared.js";

/**
 * @typedef {object} ProcessOutcome
 * @property {string} [status]
 * @property {number | null} [exitCode]
 * @property {string | number | null} [exitSignal]
 * @property {string} [exitReason]
 * @property {string} [output] Missing where only the diagnostic event is known.
 *
 * @typedef {object} ToolResult
 * @property {{type: string, text?: string}[]} content
 * @property {Record<string, unknown>} [details]
 */

const MIN_TRUNCATED_CHARS = 99_999; // one less than the limit, which does not split a surrogate pair
// Each is more than the host later shows the model: at most 64,000 characters, of which 4,000 are from the end.
const HEAD_CHARS = 90_000;
const TAIL_CHARS = 8000;
const REGISTRY_MODULE_NAME = /^bash-process-registry-[\w-]+\.m?js$/;
const MISSING_TAIL_NOTE = "(The last lines of the output are missing, and may have reported an error.)";
const MISSING_STATUS_NOTE = "\n\n(The exit status is missing. Do not assume that the command succeeded.)";

/** Find the host's `getSession`. Its module is internal and has a hashed name, so a later host may lack it. */
function loadProcessRegistry() {
  const scriptPath = fs.realpathSync(process.argv[1]);
  const scriptDirectory = path.dirname(scriptPath);
  const directory = path.basename(scriptDirectory) === "dist" ? scriptDirectory : path.join(scriptDirectory, "dist");
  // A plugin's own `import()` evaluates a copy of the module, whose registry is empty.
  const requireFromHost = createRequire(scriptPath);
  const names = fs.readdirSync(directory).filter((name) => REGISTRY_MODULE_NAME.test(name));
  shared.getProcessSession = names.map((name) => requireFromHost(path.join(directory, name)).getSession).find(Boolean);
  if (!shared.getProcessSession) throw new Error(`no module in ${directory} exports getSession`);
}

/** @param {any} api The plugin API of the copy that runs services. */
export async function startProcessTracking(api) {
  try {
    shared.trackingDisposers = [api.runtime.events.onAgentEvent(trackProcess)];
    // @ts-expect-error The host supplies its SDK at run time.
    const diagnostics = await import("openclaw/plugin-sdk/diagnostic-runtime");
    shared.trackingDisposers.push(diagnostics.onDiagnosticEvent(trackCompletion));
    shared.drainDiagnostics = diagnostics.waitForDiagnosticEventsDrained;
    loadProcessRegistry();
  } catch (error) {
    report(`cannot restore the end of command output over 100,000 characters: ${error}`);
  }
}

export function stopProcessTracking() {
  for (const dispose of shared.trackingDisposers?.splice(0) ?? []) dispose();
}

/**
 * Keep a reference to a call's process, which the host's registry drops when the process exits.
 * @param {{stream: string, runId: string, data?: Record<string, any>}} event An agent event of the host.
 */
function trackProcess({ stream, runId, data }) {
  if (stream !== "tool" || data?.name !== "exec") return;
  const key = `${runId}:${data.toolCallId}`;
  if (data.phase === "result") sharedMap("processes").delete(key);
  const session = data.phase === "update" && shared.getProcessSession?.(data.partialResult?.details?.sessionId);
  if (session) remember(sharedMap("processes"), key, session);
}

/** @param {Record<string, any>} event A diagnostic event. It has no call id, only the session and the command's length. */
function trackCompletion({ type, sessionKey, commandLength, outcome: status, exitCode, exitSignal, failureKind }) {
  if (type !== "exec.process.completed") return;
  const exitReason = failureKind?.startsWith("shell-") ? "exit" : failureKind;
  remember(sharedMap("completions"), `${sessionKey}:${commandLength}`, { status, exitCode, exitSignal, exitReason });
}

/**
 * @param {string} callKey
 * @param {string} completionKey
 * @returns {Promise<ProcessOutcome | undefined>}
 */
async function findOutcome(callKey, completionKey) {
  const session = sharedMap("processes").get(callKey);
  if (session?.exited && typeof session.aggregated === "string") {
    const { terminalStatus: status, exitCode, exitSignal, exitReason, aggregated: output } = session;
    return { status, exitCode, exitSignal, exitReason, output };
  }
  await shared.drainDiagnostics?.();
  return sharedMap("completions").get(completionKey);
}

/** @param {ProcessOutcome} outcome */
function formatExitStatus({ exitCode, exitReason }) {
  if (exitReason && exitReason !== "exit") return `\n\n(Command failed: ${exitReason})`;
  return exitCode ? `\n\n(Command exited with code ${exitCode})` : "";
}

/**
 * Tool-result middleware. It must not throw, or the host discards the result.
 * @param {{toolName: string, toolCallId: string, args: {command?: string}, result: ToolResult}} event
 * @param {{runId?: string, sessionKey?: string}} ctx
 * @returns {Promise<{result: ToolResult} | undefined>}
 */
export async function restoreResult({ toolName, toolCallId, args, result }, { runId, sessionKey }) {
  // A Code Mode cell is an `exec` call too, and has no process.
  if (toolName !== "exec" || result.details?.truncated !== true || "code" in args) return undefined;
  const outcome = await findOutcome(`${runId}:${toolCallId}`, `${sessionKey}:${args.command?.length}`);
  const { output, ...status } = outcome ?? {};
  const details = outcome ? { ...status, timedOut: outcome.exitReason?.endsWith("timeout") === true } : result.details;
  const text = result.content[0]?.text ?? "";
  if (text.length < MIN_TRUNCATED_CHARS) return { result: { ...result, details } };
  const tail = output?.trimEnd().slice(-TAIL_CHARS) ?? MISSING_TAIL_NOTE;
  const restoredText = `${text.slice(0, HEAD_CHARS)}\n[...]\n${tail}${outcome ? formatExitStatus(outcome) : MISSING_STATUS_NOTE}`;
  const content = [{ type: "text", text: restoredText.toWellFormed() }, ...result.content.slice(1)];
  return { result: { ...result, content, details } };
}
