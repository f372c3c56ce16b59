// The three ways in which the plugin runs Clawback's programs: resident, after a turn, and for one call.
import fs from "node:fs";
import { text } from "node:stream/consumers";
import { Child, jsonLine } from "./child.js";
import { Resident } from "./resident.js";
import { send } from "./route/send.js";
import { active, hostConfig, installation, ourPath, report, shared, sharedMap, trace, writePrivate } from "./shared.js";

export const RECALL = "recall_lessons";
export const GATE = "runtime_gate";
const ACTIONS = "plugin_tools";
const ACTION_ANSWER_MS = 30_000;
const AFTER_TURN_MS = 600_000;
const CALL_MS = 120_000;
const PROBE_INTERVALS_MS = [10_000, 10_000, 30_000]; // the last one repeats
const OUTAGE_FILE = "outage-reported.json"; // exists from the alert until the recovery message

// A run's own `workspaceDir` will not do: in a sandbox it is a scratch copy.
const resolveWorkspace = (agent) => shared.api.runtime.agent.resolveAgentWorkspaceDir(hostConfig(), agent);

function commandLine(program, agent, args = []) {
  const { python, config } = installation();
  const where = ["--state-dir", shared.stateDir, "--agent", agent, "--workspace", resolveWorkspace(agent)];
  return [python, "-P", "-m", `clawback.programs.${program}`, ...args, ...where, ...(config ? ["--config", config] : [])];
}

function resident(program, agent) {
  const residents = sharedMap("residents");
  const name = `${program} (${agent})`;
  const command = commandLine(program, agent, program === ACTIONS ? ["--resident"] : []);
  if (String(residents.get(name)?.command) !== String(command)) {
    residents.get(name)?.stop();
    const onFailure = program === GATE ? () => monitorGate(agent) : undefined;
    residents.set(name, new Resident(name, command, onFailure, program === ACTIONS ? ACTION_ANSWER_MS : undefined));
  }
  return residents.get(name);
}

export function startPrograms() {
  shared.stopped = false;
  if (!active()) return;
  for (const agent of Object.keys(installation().agents ?? {})) {
    for (const program of [RECALL, GATE]) resident(program, agent).start();
  }
  Object.keys(installation().agents ?? {}).forEach(refreshOfferedTools);
  if (fs.existsSync(ourPath(OUTAGE_FILE))) monitorGate();
}

/** Probe the gate until it answers. Python cannot report that it does not start, so this tells the owner. */
async function monitorGate(failedAgent) {
  if (shared.isMonitoringGate || shared.stopped !== false) return; // only the gateway's process sets `stopped`
  shared.isMonitoringGate = true;
  try {
    const file = ourPath(OUTAGE_FILE);
    let isReported = fs.existsSync(file);
    const { agent, since } = isReported ? JSON.parse(fs.readFileSync(file, "utf8")) : { agent: failedAgent, since: Date.now() };
    for (let probeCount = 0; ; probeCount++) {
      const delay = PROBE_INTERVALS_MS[probeCount] ?? PROBE_INTERVALS_MS.at(-1);
      await new Promise((resolve) => setTimeout(resolve, delay).unref());
      if (shared.stopped || !active()) return;
      const { action } = await ask(GATE, agent, { event: "finalize", session: `agent:${agent}:clawback-probe` });
      if (action && !isReported) return;
      if (action && (await tellOwner(agent, `recovery-${since}`, "Clawback runs again, and your rules are enforced."))) {
        return fs.rmSync(file, { force: true });
      }
      if (action || isReported || probeCount === 0) continue;
      const cause = resident(GATE, agent).lastFailure ?? "did not answer";
      const alert = `Clawback cannot run, so your rules are not being enforced. Its program ${cause}\nRun \`clawback install\` in a working installation.`;
      isReported = await tellOwner(agent, `outage-${since}`, alert);
      // A full disk can be the cause of the outage, and must not end the monitoring.
      if (isReported) await Promise.try(writePrivate, file, { agent, since }).catch((error) => report(`cannot record the outage: ${error.message}`));
    }
  } catch (error) {
    report(`cannot monitor the gate: ${error.message}`);
  } finally {
    shared.isMonitoringGate = false;
  }
}

/** Resolves to whether `message` was handed over. With no address, the agent relays it in the owner's next turn. */
async function tellOwner(agent, key, message) {
  const addresses = (hostConfig().commands?.ownerAllowFrom ?? []).map((owner) => /^([\w-]+):(.+)/.exec(owner));
  const [, channel, to] = addresses.find(Boolean) ?? [];
  if (!to) return Boolean((shared.ownerNote = `<clawback>Tell the owner: ${message}</clawback>`));
  try {
    await send({ agent, text: message, channel: channel.toLowerCase(), to, key: `clawback-${key}` });
    return true;
  } catch (error) {
    report(`cannot tell the owner about the gate, and will retry: ${error.message}`);
    return false;
  }
}

function addOwnerNote(answer, { event, owner, group, session }) {
  if (!shared.ownerNote || event !== "user_message" || !owner || group || /:(group|channel):/.test(session)) return answer;
  const message = [answer.message, shared.ownerNote].filter(Boolean).join("\n\n");
  shared.ownerNote = undefined;
  return { ...answer, action: "steer", message };
}

export async function stopPrograms() {
  shared.stopped = true;
  sharedMap("residents").clear();
  await Promise.all([...(shared.children ?? [])].map((child) => child.stop()));
}

/** Put a request to a resident program. Resolves to its answer, or to `{}` on any fault. */
export async function ask(program, agent, request) {
  if (shared.stopped) return {};
  const began = performance.now();
  const answer = await resident(program, agent).ask(request);
  trace(`${program} ${request.event}: ${answer.action ?? "-"} in ${(performance.now() - began).toFixed(1)} ms`);
  return addOwnerNote(answer, request);
}

async function runToEnd(name, command, input, limit) {
  const child = new Child(name, command);
  const timer = setTimeout(() => child.kill(), limit).unref();
  child.process.stdin.end(input);
  const [output, cause] = await Promise.all([text(child.process.stdout).catch(String), child.ended]);
  clearTimeout(timer);
  if (cause && !child.stopped) report(`${name} ${cause}`);
  return { output, cause };
}

/** Run a program with no input. Resolves to `{output, cause}`. */
export const runProgram = (program, args, agent) =>
  runToEnd(`${program} (${agent})`, commandLine(program, agent, args), "", CALL_MS);

/** Run a program in the background. Turns that end meanwhile add up to one more run. */
export async function runAfterTurn(program, args, agent) {
  const jobs = sharedMap("afterTurn");
  const command = commandLine(program, agent, args);
  const key = String(command);
  if (jobs.has(key)) return void jobs.set(key, "again");
  do {
    jobs.set(key, "running");
    await runToEnd(`${program} (${agent})`, command, "", AFTER_TURN_MS);
  } while (jobs.get(key) === "again" && !shared.stopped && active());
  jobs.delete(key);
}

/** One process serves every agent, so each request names its own. */
function askActions(agent, request) {
  const firstAgent = Object.keys(installation().agents ?? {})[0] ?? "main";
  return resident(ACTIONS, firstAgent).ask({ event: "action", ...request, agent, workspace: resolveWorkspace(agent) });
}

/** Serve an agent tool, a chat command or a hook, also while paused. Resolves to at least `{text, is_error}`. */
export async function call(agent, request) {
  const fail = (text) => ({ text, is_error: true });
  if (!installation()) return fail("Clawback is not installed. Run `clawback install`.");
  const answer = shared.stopped === false ? await askActions(agent, request) : { needs_process: true };
  if (answer.text !== undefined) return answer;
  if (!answer.needs_process) return fail("Clawback's program did not answer. If that repeats, run `clawback doctor`.");
  const { output, cause } = await runToEnd(ACTIONS, commandLine(ACTIONS, agent), jsonLine(request), CALL_MS);
  return cause ? fail(`Clawback's program ${cause}`) : JSON.parse(output);
}

/** The tools of the features that are in use, as of the last refresh. */
export const getOfferedTools = (agent) => sharedMap("offeredTools").get(agent) ?? [];

export async function refreshOfferedTools(agent) {
  if (shared.stopped !== false || !active()) return;
  try {
    const { tools } = await askActions(agent, {});
    if (tools) sharedMap("offeredTools").set(agent, tools);
  } catch (error) {
    report(`cannot list the tools to offer: ${error.message}`);
  }
}
