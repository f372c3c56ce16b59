// A turn's events, put to the programs, and their answers put in place.
import { randomUUID } from "node:crypto";
import { ask, GATE, RECALL, runAfterTurn } from "./programs.js";
import { canRevise, isReplaySafe, isSilent } from "./revision.js";
import { claimInjections, settleInjections } from "./route/injections.js";
import { limitPromptTools } from "./route/isolated.js";
import { rpc } from "./route/rpc.js";
import { about, collectFacts, isOurs, latestRun, resolveRuntime, runOf } from "./runs.js";
import { fired, remember, report } from "./shared.js";

// Tool Search hides most tools behind this one.
const WRAPPER = "tool_call";
// Ten minutes is the host's maximum. A timeout denies the call.
const APPROVAL = { title: "Allow this once?", allowedDecisions: ["allow-once", "deny"], timeoutMs: 600_000 };
const CODE_CELL = "code_mode_exec";

const AFTER_TURN = [
  { program: "take_feedback", args: [], when: (run) => run.owner },
];

const paragraphs = (...texts) => texts.filter(Boolean).join("\n\n");
const textOf = ({ message }) => (typeof message === "string" && message) || undefined;

async function lessons(run, request) {
  const answer = await ask(RECALL, run.agent, { ...about(run), ...request });
  if (typeof answer.brief === "string" && answer.brief) run.brief = answer.brief;
  run.hasDeferredHint ||= answer.deferred === true;
  if (answer.runtime) fired(`runtime.${run.agent}.${answer.runtime}`);
  if (answer.unknown_event) fired(`unknown-event.${run.agent}.${answer.unknown_event}`);
  return textOf(answer);
}

/** The gate's message, if its verdict is the one action that this event can carry out. */
async function verdict(action, run, request) {
  const answer = await ask(GATE, run.agent, { ...about(run), ...request });
  run.audience ??= answer.audience;
  return answer.action === action ? textOf(answer) : undefined;
}

export async function onPrompt(event, ctx) {
  const run = runOf(ctx);
  if (isOurs(run.session)) return limitPromptTools(run.session);
  // A fallback model builds the prompt again, and may have another runtime.
  run.runtime = await resolveRuntime(run.agent, ctx).catch((error) => report(`unknown runtime: ${error.message}`));
  run.isRevising = false;
  // A revision or a retry builds the prompt again, from the host's words. It gets the same context.
  run.context ??= await contextFor(run, event, ctx);
  if (!run.context && !run.brief) return undefined;
  return { prependContext: run.context || undefined, appendSystemContext: run.brief };
}

async function contextFor(run, { currentUserMessage, prompt, messages }, ctx) {
  await collectFacts(run, ctx, messages);
  const request = { text: currentUserMessage ?? prompt, fresh: messages.length === 0 || run.isRestarted === true };
  const texts = await Promise.all([
    lessons(run, { event: "prompt", message_count: messages.length, ...request }),
    verdict("steer", run, { event: "user_message", with_audience: true, ...request }),
  ]);
  return paragraphs(...texts, ...(run.audience?.claims_notes ? claimInjections(run) : []));
}

/** The raw facts from which host/runtimes selects an adapter. */
const describeHost = (run, hook) => ({ hook, ...run.runtime, wrapper: run.wrapper });

export async function onToolCall({ toolName: tool, params: args, toolCallId, toolKind }, ctx) {
  const run = runOf(ctx);
  // A wrapped call comes here too, under its own name.
  const wrapper = tool === WRAPPER ? tool : toolKind === CODE_CELL ? toolKind : undefined;
  run.wrapper = wrapper ?? run.wrapper;
  const request = { event: "tool_call", call_id: toolCallId, tool, args, host: describeHost(run, "before_tool_call") };
  const answer = wrapper ? {} : await ask(GATE, run.agent, { ...about(run), ...request });
  const blockReason = (answer.action === "block" && textOf(answer)) || (await getDeferredHint(run, request));
  // A cell gets the reason as a return value, which its code may discard.
  if (blockReason && run.wrapper === CODE_CELL) run.pendingTexts.push([blockReason]);
  if (blockReason) return { block: true, blockReason };
  run.isSpawning ||= tool === "sessions_spawn";
  run.sideEffects ||= !isReplaySafe(tool, args);
  if (answer.action !== "confirm") return undefined;
  return { requireApproval: { ...APPROVAL, description: answer.message } };
}

async function getDeferredHint(run, request) {
  await run.pendingTexts.at(-1); // `onAfterToolCall` does not wait for its answers
  return run.hasDeferredHint ? lessons(run, request) : undefined;
}

/** Drop images and other binary blocks, also from a wrapped result. */
function keepText(result) {
  if (!Array.isArray(result?.content)) return result;
  const details = result.details?.result ? { ...result.details, result: keepText(result.details.result) } : result.details;
  return { content: result.content.filter((block) => block?.type === "text"), details };
}

/** Send a result to the programs once, though the middleware and `after_tool_call` may both report it. */
function sendResult(run, hook, { toolCallId, toolName, args, params, result, isError, error, cwd }) {
  if ((run.resultHooks.get(toolCallId) ?? hook) !== hook) return void run.resultHooks.delete(toolCallId);
  remember(run.resultHooks, toolCallId, hook);
  const request = {
    event: "tool_result",
    call_id: toolCallId,
    cwd: cwd ?? run.cwd,
    tool: toolName,
    args: args ?? params,
    result: keepText(result),
    is_error: isError === true,
    host: { ...describeHost(run, hook), error, progress: run.progress.get(toolCallId) },
  };
  run.progress.delete(toolCallId);
  const texts = Promise.all([lessons(run, request), verdict("steer", run, request)]);
  run.pendingTexts.push(texts);
  return texts;
}

/** Codex waits for this hook, so it returns before the answers. The next call or result awaits them. */
export function onAfterToolCall(event, ctx) {
  const run = runOf(ctx);
  if (isOurs(run.session)) return;
  sendResult(run, "after_tool_call", event)?.catch((error) => report(`cannot send a tool result: ${error.message}`));
}

/** A Code Mode cell's result also carries the texts for the calls that the cell made. */
export async function onToolResult(event, ctx) {
  const run = runOf(ctx);
  if (isOurs(run.session)) return undefined;
  sendResult(run, "middleware", event);
  const texts = [...new Set((await Promise.all(run.pendingTexts.splice(0))).flat())].filter(Boolean);
  const content = [...event.result.content, ...texts.map((text) => ({ type: "text", text }))];
  return texts.length ? { result: { ...event.result, content } } : undefined;
}

export async function onFinalize({ lastAssistantMessage: text }, ctx) {
  const run = runOf(ctx);
  if (isOurs(run.session)) return undefined;
  run.answer = text;
  run.isFinalized = true;
  const can_revise = canRevise(run) && !isSilent(text);
  const reason = await verdict("revise", run, { event: "finalize", text, can_revise, draft: run.draft });
  if (!reason || !can_revise) return undefined;
  run.draft ??= text;
  run.answer = undefined;
  run.isRevising = true;
  return { action: "revise", reason };
}

export function onMessageSent({ to, content, success, sessionKey }, { channelId: channel, accountId }) {
  // What an unattended run announces goes out under another session, so we know it by its text.
  const run =
    latestRun((each) => each.trigger !== "user" && !each.sent && each.answer === content) ??
    latestRun((each) => each.session === sessionKey);
  if (!run || !success || !content) return undefined;
  if (run.trigger === "user" ? run.channel !== channel : run.answer !== content) return undefined;
  run.lastSent = { content, route: { channel, to, accountId } };
  return run.endedAt && sendFollowUp(run);
}

/** The gate's note on a delivered reply, and a withheld draft whose revision brought no answer, follow as a message. */
async function sendFollowUp(run) {
  const draft = isSilent(run.answer) ? run.draft : undefined;
  const text = draft ?? run.answer;
  if (run.sent || run.isRevising || isSilent(text)) return;
  run.sent = true;
  const message = paragraphs(draft, await verdict("steer", run, { event: "sending", text, draft: run.draft }));
  if (!message) return;
  const { session: sessionKey, agent: agentId } = run;
  if (!run.lastSent) return void (await rpc("chat.inject", { sessionKey, agentId, message }));
  await rpc("send", { ...run.lastSent.route, threadId: run.threadId, agentId, message, idempotencyKey: randomUUID() });
}

export function onEnd({ messages }, ctx) {
  const run = runOf(ctx);
  run.endedAt = Date.now();
  run.isSpawning = false;
  if (isOurs(run.session)) return;
  const last = messages.findLast((message) => message.role === "assistant");
  const isAnswered = last !== undefined && !["error", "aborted"].includes(last.stopReason);
  // Claude CLI has no finalize hook.
  if (isAnswered && !run.draft) run.answer ??= [last.content].flat().map((block) => block?.text ?? "").join("");
  // Without that hook, as also after a reply through the `message` tool, the gate learns here that the turn has ended.
  if (!run.isFinalized && isAnswered) {
    run.isFinalized = true;
    const finalized = verdict("revise", run, { event: "finalize", text: run.answer, can_revise: false });
    finalized.catch((error) => report(`cannot report the end of a turn: ${error.message}`));
  }
  // Webchat has no `message_sent`, and block streaming delivers the reply before the run ends.
  if (run.channel === "webchat" || (run.lastSent && run.answer?.trimEnd().endsWith(run.lastSent.content.trim()))) {
    sendFollowUp(run).catch((error) => report(`cannot send a note after the reply: ${error.message}`));
  }
  settleInjections(run, isAnswered);
  if (run.audience?.is_recorded === false) return;
  for (const { program, args, when } of AFTER_TURN) {
    if (when(run)) runAfterTurn(program, args, run.agent).catch((error) => report(`${program}: ${error.message}`));
  }
}
