// The entry of a benchmark's copy of the plugin. It times each handler of a tool call, inside the real gateway.
import fs from "node:fs";
// @ts-expect-error The benchmark renames the plugin's own entry to this.
import plugin from "./untimed.js";

/** @typedef {(event: any, ctx: any) => Promise<unknown> | unknown} Handler */

/**
 * @param {string} hook
 * @param {string} callId
 * @param {number} milliseconds
 */
function recordDuration(hook, callId, milliseconds) {
  fs.appendFileSync(`${process.env.HOME}/durations.jsonl`, `${JSON.stringify([hook, callId, milliseconds])}\n`);
}

/** @type {(hook: string, handler: Handler) => Handler} */
const timeHandler = (hook, handler) => async (event, ctx) => {
  const start = performance.now();
  const result = await handler(event, ctx);
  if (event.toolCallId) recordDuration(hook, event.toolCallId, performance.now() - start);
  return result;
};

/** @param {any} api */
function register(api) {
  plugin.register({
    ...api,
    /** @type {(hook: string, handler: Handler, options: unknown) => void} */
    on: (hook, handler, options) => api.on(hook, timeHandler(hook, handler), options),
    /** @type {(handler: Handler, options: unknown) => void} */
    registerAgentToolResultMiddleware: (handler, options) =>
      api.registerAgentToolResultMiddleware(timeHandler("middleware", handler), options),
  });
}

export default { ...plugin, register };
