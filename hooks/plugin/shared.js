// What all parts share: the install record, the log, and state that outlives one copy of this code.
import fs from "node:fs";
import path from "node:path";

const TOUCH_EVERY_MS = 60_000;
const MOST_REMEMBERED = 500;

// The host loads several copies of a plugin in one process, and spreads the events among them.
export const shared = (globalThis[Symbol.for("clawback.plugin")] ??= {});
export const sharedMap = (name) => (shared[name] ??= new Map());

export function attach(api) {
  shared.api ??= api;
  shared.stateDir = api.runtime.state.resolveStateDir();
}

/** Set a key, and forget the oldest when there are too many. */
export function remember(map, key, value) {
  map.delete(key);
  map.set(key, value);
  if (map.size > MOST_REMEMBERED) map.delete(map.keys().next().value);
  return value;
}

export const ourPath = (...names) => path.join(shared.stateDir, "clawback", ...names);
export const hostConfig = () => shared.api.runtime.config.current();
export const paused = () => fs.existsSync(ourPath("paused"));
export const active = () => !paused() && installation() !== undefined;

/** Read each time, so that a repeated `clawback install` needs no restart. */
export function installation() {
  try {
    const record = JSON.parse(fs.readFileSync(ourPath("install.json"), "utf8"));
    if (record.format !== 1 || typeof record.python !== "string") throw new Error("it has another format");
    return record;
  } catch (error) {
    return report(`cannot use install.json (${error.message}). Run \`clawback install\`.`);
  }
}

export function writePrivate(file, content) {
  fs.writeFileSync(`${file}.tmp`, JSON.stringify(content), { mode: 0o600, flush: true });
  fs.renameSync(`${file}.tmp`, file);
}

/** Log a fault, once. */
export function report(fault) {
  const reported = sharedMap("reported");
  if (!reported.has(fault)) shared.api.logger.warn(`clawback: ${fault}`);
  remember(reported, fault, true);
}

export function trace(message) {
  const wanted = (process.env.CLAWBACK_DEBUG ?? "").split(/[,\s]+/);
  if (wanted.includes("1") || wanted.includes("plugin")) shared.api.logger.info(`clawback: ${message}`);
}

/** Leave proof of life for `clawback doctor`. */
export function fired(event) {
  trace(event);
  const touched = sharedMap("touched");
  if (Date.now() - touched.get(event) < TOUCH_EVERY_MS) return;
  touched.set(event, Date.now());
  fs.promises
    .mkdir(ourPath("fired"), { recursive: true, mode: 0o700 })
    .then(() => fs.promises.writeFile(ourPath("fired", `plugin.${event}`), ""))
    .catch((error) => report(`cannot record that it ran: ${error.message}`));
}
