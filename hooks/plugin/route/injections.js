// Text that waits for the owner's next direct message.
// The host's own queue would give it to whoever writes next in the shared session, and drop it at a reset.
import fs from "node:fs";
import { ourPath, report, sharedMap, writePrivate } from "../shared.js";

const FORMAT = 1;
const RECEIPT_MS = 30 * 86_400_000;
const MOST_WAITING = 32;
const MOST_CHARACTERS = 32_768;
const CLAIM_MS = 3_600_000;

// An entry is {agent, key, until, text}. Once taken it loses its text and serves as the receipt.
const file = () => ourPath("injections.json");
const save = (entries) => writePrivate(file(), { format: FORMAT, entries });
const nameOf = ({ agent, key }) => `${agent}:${key}`;
const entryFor = (request, entries) => entries.find((entry) => nameOf(entry) === nameOf(request));
const isClaimed = (entry) => Date.now() - sharedMap("claims").get(nameOf(entry)) < CLAIM_MS;

function load() {
  if (!fs.existsSync(file())) return [];
  let stored;
  try {
    stored = JSON.parse(fs.readFileSync(file(), "utf8"));
    if (!(stored.format > FORMAT)) return stored.entries.filter((entry) => entry.until > Date.now());
  } catch (error) {
    const aside = `${file()}.corrupt-${Date.now()}`;
    fs.renameSync(file(), aside);
    report(`moved an unreadable file (${error.name}) to ${aside}.`);
    return [];
  }
  throw new Error(`${file()} is from a newer Clawback. Upgrade, and run \`clawback install\`.`);
}

export function inject({ agent, key, text, lifetime }) {
  const entries = load();
  const known = entryFor({ agent, key }, entries);
  if (known) return { taken: !known.text };
  if (text.length > MOST_CHARACTERS) throw new Error(`the text is longer than ${MOST_CHARACTERS} characters`);
  if (entries.filter((entry) => entry.agent === agent && entry.text).length >= MOST_WAITING) {
    throw new Error(`${MOST_WAITING} texts already wait for the owner`);
  }
  save([...entries, { agent, key, text, until: Date.now() + lifetime * 1000 }]);
  return { taken: false };
}

export function withdraw(request) {
  const entries = load();
  const known = entryFor(request, entries);
  if (known && (!known.text || isClaimed(known))) return { taken: true };
  if (known) save(entries.filter((entry) => entry !== known));
  return { taken: false };
}

/** The texts for this turn, which no other turn gets while it runs. */
export function claimInjections(run) {
  const entries = load().filter((entry) => entry.agent === run.agent && entry.text && !isClaimed(entry));
  run.injections = entries.map(nameOf);
  for (const name of run.injections) sharedMap("claims").set(name, Date.now());
  return entries.map((entry) => entry.text);
}

/** If the model never answered, the texts wait for another turn. */
export function settleInjections({ injections = [] }, answered) {
  for (const name of injections) sharedMap("claims").delete(name);
  if (!answered || !injections.length) return;
  const receipt = ({ agent, key }) => ({ agent, key, until: Date.now() + RECEIPT_MS });
  save(load().map((entry) => (injections.includes(nameOf(entry)) ? receipt(entry) : entry)));
}
