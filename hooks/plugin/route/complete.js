// One completion by an agent's model. The host has two calls for this, and each tells half of what we need.
import { resolveRuntime } from "../runs.js";
import { hostConfig, shared, trace } from "../shared.js";

export async function complete(request, signal) {
  const { entries, list } = hostConfig().agents ?? {};
  const onlyAgent = Object.keys(entries ?? list ?? {}).length <= 1;
  // The direct call bypasses Codex and Claude CLI, and with them the login that the user chose.
  const isDirect = onlyAgent && (await resolveRuntime(request.agent)).id === "openclaw";
  return (isDirect && (await direct(request, signal))) || isolated(request, signal);
}

/** Tells the usage, but not why it failed, and is not allowed to choose among agents. */
async function direct({ prompt, max_tokens }, signal) {
  try {
    const { text, provider, model, usage, stopReason } = await shared.api.runtime.llm.complete({
      messages: [{ role: "user", content: prompt }],
      maxTokens: max_tokens ?? undefined,
      purpose: "clawback",
      signal,
    });
    if (["error", "aborted"].includes(stopReason)) return undefined;
    const { inputTokens = 0, cacheReadTokens = 0, cacheWriteTokens = 0, outputTokens, costUsd } = usage;
    const input_tokens = inputTokens + cacheReadTokens + cacheWriteTokens;
    const counted = input_tokens ? { input_tokens, output_tokens: outputTokens ?? 0, cost_usd: costUsd } : undefined;
    return { text, model: `${provider}/${model}`, usage: counted, stop_reason: stopReason };
  } catch (error) {
    if (error.code === "LLM_COMPLETION_NOT_AUTHORIZED") throw error;
    return trace(`no direct completion: ${error.message}`);
  }
}

/** Serves any agent and runtime, and names the provider's error, but tells no usage. */
async function isolated({ agent: agentId, prompt, timeout }, signal) {
  const { subagent, modelConfig } = shared.api.runtime;
  const { provider, model } = modelConfig.resolveDefaultModelForAgent({ cfg: hostConfig(), agentId });
  try {
    const timeoutMs = Math.ceil(timeout * 1000);
    // After a reload our socket inherits the finished request that loaded us, in which the host admits no work.
    const { runDetachedWebhookWork: detached } = await import("openclaw/plugin-sdk/webhook-request-guards");
    const { text } = await detached(() => subagent.complete({ agentId, message: prompt, timeoutMs, signal }));
    return { text, model: `${provider}/${model}` };
  } catch (error) {
    const { message, status } = error.cause ?? error;
    return { error: message ?? error.message, kind: "provider", status };
  }
}
