// When the host honours a request to revise: only while each tool call of the run is one that it could safely repeat.

// From the host's `isReplaySafeToolCall`. A call that is not listed counts as a side effect.
const SAFE_TOOLS = new Set(
  `agents_list conversations_list find get_goal glob grep ls memory_get pdf read search sessions_history sessions_list
   sessions_search tool_describe tool_search view_image web_fetch web_search x_search`.split(/\s+/),
);
const SAFE_ACTIONS = new Set(
  "process:list process:log browser:console browser:profiles browser:snapshot browser:status browser:tabs".split(" "),
);

export const isReplaySafe = (tool, args) => SAFE_TOOLS.has(tool) || SAFE_ACTIONS.has(`${tool}:${args?.action}`);

/** In groups and unattended runs the agent may stay silent, and nothing would go out to carry a withheld draft. */
export const canRevise = (run) => !run.sideEffects && run.trigger === "user" && !run.group && run.audience?.is_shared !== true;

export const isSilent = (text) => /^\s*(NO_REPLY)?\s*$/i.test(text ?? "");
