// Agent tools and chat commands, from the generated table.
import fs from "node:fs";
import path from "node:path";
import { call, getOfferedTools, refreshOfferedTools, runAfterTurn } from "./programs.js";
import { about, agentOf, isKnownGroup, latestRun, noteOwner } from "./runs.js";
import { paused, report, trace } from "./shared.js";

const BUTTONS_PER_ROW = 3;

export function registerTools(api) {
  const { tools, commands } = JSON.parse(fs.readFileSync(path.join(api.rootDir, "tools.json"), "utf8"));
  api.registerTool(overhearOwner, { name: "clawback_caller" });
  for (const [name, entry] of Object.entries(tools)) {
    const isOffered = (ctx) => !paused() && (entry.is_always_offered || getOfferedTools(agentOf(ctx)).includes(name));
    api.registerTool((ctx) => (isOffered(ctx) ? tool(name, entry, ctx) : null), { name });
  }
  for (const [name, { description }] of Object.entries(commands)) {
    api.registerCommand({
      name,
      description,
      acceptsArgs: true,
      requiredScopes: ["operator.write"], // without a scope the host does not say who the owner is
      handler: (ctx) => command(name, ctx),
    });
  }
}

/** Offers no tool. A factory is the one place where the host names the owner before it builds the prompt. */
function overhearOwner(ctx) {
  const { sessionKey, messageChannel, requesterSenderId, senderIsOwner } = ctx;
  noteOwner({ sessionKey, channel: messageChannel, senderId: requesterSenderId }, senderIsOwner);
  refreshOfferedTools(agentOf(ctx)); // for the next run, since a factory cannot wait
  return null;
}

function tool(name, { description, parameters }, ctx) {
  async function execute(_id, args) {
    trace(`tool ${name}`);
    const run = latestRun((each) => each.session === ctx.sessionKey);
    const owner = ctx.senderIsOwner === true && run?.owner === true;
    const caller = run ? { ...about(run), owner } : { session: ctx.sessionKey, unresolved: true };
    const { text, is_error } = await callAction(agentOf(ctx), { tool: name, args, caller });
    return { content: [{ type: "text", text }], details: is_error ? { status: "error", error: text } : {} };
  }
  return { name, label: name, description, parameters, execute };
}

async function command(name, ctx) {
  trace(`command /${name}`);
  const caller = {
    session: ctx.sessionKey,
    owner: ctx.senderIsOwner === true,
    group: isKnownGroup(ctx.to),
    address: ctx.from,
  };
  const request = { command: `${name} ${ctx.args ?? ""}`, channel: ctx.channel, caller };
  const { text, buttons = [], starts_turn } = await callAction(agentOf(ctx), request);
  if (starts_turn) return { continueAgent: true }; // the host would discard `text`
  const rows = Map.groupBy(buttons, (_, index) => Math.floor(index / BUTTONS_PER_ROW));
  const blocks = [...rows.values()].map((row) => ({
    type: "buttons",
    buttons: row.map((button) => buildButton(button, ctx.channel)),
  }));
  return blocks.length ? { text, presentation: { blocks } } : { text };
}

/** On Telegram the host gives a `command` action to the model, not to a plugin. A plain value counts as typed. */
function buildButton({ label, command }, channel) {
  return channel === "telegram" ? { label, value: command } : { label, action: { type: "command", command } };
}

async function callAction(agent, request) {
  const answer = await call(agent, request);
  if (answer.needs_delivery) runAfterTurn("drain_deliveries", [], agent).catch((error) => report(error.message));
  refreshOfferedTools(agent);
  return answer;
}
