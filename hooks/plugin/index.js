// The table from the host's events to Clawback. The plugin carries; the programs decide.
import { restoreResult, startProcessTracking, stopProcessTracking } from "./large_results.js";
import { guardIsolated } from "./route/isolated.js";
import { closeRoute, openRoute } from "./route/server.js";
import { runProgram, startPrograms, stopPrograms } from "./programs.js";
import { registerReportTab } from "./report_tab.js";
import { noteChat, noteProgress, noteSpawn } from "./runs.js";
import { active, attach, fired, report, shared } from "./shared.js";
import { registerTools } from "./tools.js";
import { onAfterToolCall, onEnd, onFinalize, onMessageSent, onPrompt, onToolCall, onToolResult } from "./turn.js";

// No `before_dispatch` or `before_agent_run`: with either, the host stops recovering webchat turns after a restart.
// No `reply_payload_sending` or `message_sending`: with either, it turns off streaming previews and task progress.
const EVENTS = {
  before_prompt_build: onPrompt,
  before_tool_call: onToolCall,
  after_tool_call: onAfterToolCall,
  before_agent_finalize: onFinalize,
  message_sent: onMessageSent,
  agent_end: onEnd,
  subagent_spawned: noteSpawn,
};

// The host blocks a turn or a tool call when some of these hooks throw, so none may.
const harmless = (name, handler) => async (event, ctx) => {
  try {
    if (!active()) return undefined;
    fired(name);
    return await handler(event, ctx);
  } catch (error) {
    return report(`${name} failed, and the turn went on: ${error.message}`);
  }
};

export default {
  id: "clawback",
  name: "Clawback",
  register(api) {
    attach(api);
    for (const [name, handler] of Object.entries(EVENTS)) api.on(name, harmless(name, handler));
    // The host truncates results while Clawback is paused too.
    api.registerAgentToolResultMiddleware(restoreResult, { runtimes: ["openclaw"] });
    api.registerAgentToolResultMiddleware(harmless("tool_result", onToolResult), { runtimes: ["openclaw"] });
    api.registerHook("message:preprocessed", harmless("message", noteChat), { name: "clawback-chats" });
    // The limits of our own runs fail closed, and hold while Clawback is paused.
    api.on("before_tool_call", guardIsolated, { priority: 100 });
    registerTools(api);
    registerReportTab(api, runProgram);
    api.registerService({ id: "clawback-processes", start: () => startProcessTracking(api), stop: stopProcessTracking });
    api.registerService({
      id: "clawback",
      async start(ctx) {
        shared.api = api;
        shared.getCron = () => ctx.getCron();
        shared.stopProgress = api.runtime.events.onAgentEvent(noteProgress);
        startPrograms();
        await openRoute();
      },
      stop: () => Promise.all([shared.stopProgress?.(), closeRoute(), stopPrograms()]),
    });
  },
};
