// What both hooks share. It lives in a hook's folder because the host copies and loads nothing else.
import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";

export function stateDir() {
  const { OPENCLAW_STATE_DIR: chosen, OPENCLAW_HOME: home, OPENCLAW_PROFILE: profile } = process.env;
  const usual = profile && profile.toLowerCase() !== "default" ? `~/.openclaw-${profile}` : "~/.openclaw";
  return (chosen?.trim() || usual).replace(/^~(?=\/|$)/, () => home?.trim() || homedir());
}

export const ownFile = (...names) => join(stateDir(), "clawback", ...names);

/** The content of one of our JSON files, or undefined if it is not there. */
export function readJson(path) {
  if (!existsSync(path)) return undefined;
  try {
    return JSON.parse(readFileSync(path, "utf8"));
  } catch (error) {
    // A parser's message quotes the file.
    throw new Error(`cannot read ${path} (${error.code ?? error.name})`);
  }
}

/** Make a handler that is silent while Clawback is paused, leaves proof of life, and never throws at the gateway. */
export function hook(name, events, handle) {
  const reported = new Set();
  const log = {
    trace(message) {
      const wanted = (process.env.CLAWBACK_DEBUG ?? "").split(/[,\s]+/);
      const traced = wanted.includes("1") || wanted.includes(name) || process.env.SELF_IMPROVEMENT_HOOK_DEBUG;
      if (traced) console.error(`[${name}] ${message}`);
    },
    fault(message) {
      if (reported.has(message)) return log.trace(message);
      reported.add(message);
      console.error(`[${name}] ${message}. Run \`clawback doctor\`.`);
    },
    /** Run one step, so that its failure does not cost the others. */
    attempt(step) {
      try {
        return step();
      } catch (error) {
        return log.fault(error.message);
      }
    },
  };
  return (event) => {
    const kind = `${event?.type}:${event?.action}`;
    if (!events.test(kind) || !event.context) return;
    if (existsSync(ownFile("paused"))) return log.trace(`${kind}: paused`);
    log.attempt(() => handle(event, log));
    log.attempt(() => {
      mkdirSync(ownFile("fired"), { recursive: true, mode: 0o700 });
      writeFileSync(ownFile("fired", name), `${kind}\n`);
    });
  };
}
