import { spawn } from "node:child_process";
import { hook, ownFile, readJson, stateDir } from "./hook.js";

const EVENTS = /^(command:(new|reset)|session:(auto-reset|compact:before))$/;
const DEADLINE_MS = 5 * 60_000; // a sweep that is cut short loses nothing: the next one goes on from its cursor
const running = new Map(); // by agent: the child, and the sweep that was asked for meanwhile

process.once("exit", () => running.forEach(({ child }) => child.kill("SIGKILL")));

function commandLine(agent, workspace, log) {
  const install = log.attempt(() => readJson(ownFile("install.json")));
  const options = { "state-dir": stateDir(), agent, workspace, config: install?.config };
  return [
    ...(install?.python ? [install.python, "-P", "-m", "clawback.programs.sweep_errors"] : ["sweep-errors"]),
    "--from-hook",
    ...Object.entries(options).flatMap(([name, value]) => (value ? [`--${name}`, value] : [])),
  ];
}

function sweep(agent, workspace, log) {
  if (running.has(agent)) {
    running.get(agent).next = () => sweep(agent, workspace, log);
    return;
  }
  const [program, ...args] = commandLine(agent, workspace, log);
  const child = spawn(program, args, { stdio: ["ignore", "ignore", "pipe"] });
  const run = { child };
  running.set(agent, run);

  let said = "";
  let fault;
  const deadline = setTimeout(() => {
    fault = `sweep-errors did not end within ${DEADLINE_MS / 60_000} minutes`;
    child.kill("SIGKILL");
    child.stderr?.destroy();
  }, DEADLINE_MS).unref();
  child.on("error", (error) => (fault = `cannot start ${program} (${error.code})`));
  child.on("close", (code, signal) => {
    clearTimeout(deadline);
    running.delete(agent);
    if (said) log.trace(said.trim());
    const cause = said.trim().split("\n").at(-1).replace(/\.$/, "");
    if (fault || code !== 0) log.fault(fault ?? `sweep-errors ended with ${signal ?? code}${cause && `: ${cause}`}`);
    if (run.next) log.attempt(run.next);
  });
  child.stderr?.setEncoding("utf8").on("data", (text) => (said = (said + text).slice(-2000)));
}

export default hook("clawback-sweep", EVENTS, ({ type, action, sessionKey, context }, log) => {
  // Compaction names neither the agent nor its workspace.
  const agent = context.agentId ?? /^agent:([^:]+):/.exec(sessionKey)?.[1];
  log.trace(`${type}:${action}: sweeping for ${agent ?? "the default agent"}`);
  sweep(agent, context.workspaceDir, log);
});
