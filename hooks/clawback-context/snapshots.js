// Keeps our part of a conversation's bootstrap files unchanged. A changed system prompt invalidates the provider's
// cache, restarts Claude CLI and reloads a Codex thread. The limits equal those of the brief.

/**
 * @typedef {object} BootstrapTexts
 * @property {string} agentsText The content of AGENTS.md.
 * @property {string} lessons The publishable lessons that AGENTS.md lacks.
 * @property {string[]} omittedLines The lines of publishable lessons that fit neither text.
 *
 * @typedef {BootstrapTexts & {note?: string, sessionId?: string, createdAt: number, usedAt: number}} Snapshot
 */

const MAX_IDLE_MS = 3_600_000;
const MAX_AGE_MS = 86_400_000;
const MAX_SNAPSHOT_COUNT = 200;
const LESSON_BLOCK = /\s*<!-- ACE:SKILLBOOK:START -->[\s\S]*?<!-- ACE:SKILLBOOK:END -->\s*/;

/** @type {Map<string, Snapshot>} By session key, least recently used first. */
const snapshots = new Map();

/** @param {BootstrapTexts} texts */
const listLessonLines = ({ agentsText, lessons }) =>
  `${LESSON_BLOCK.exec(agentsText)?.[0] ?? ""}\n${lessons}`.split(/\r?\n/).filter((line) => line.startsWith("- "));

/** @param {BootstrapTexts} texts */
const getUserText = ({ agentsText }) => agentsText.replace(LESSON_BLOCK, "\n").trim();

/**
 * Whether `current` differs from `snapshot` only by added lessons. A withdrawn or reworded one must go at once.
 * @param {Snapshot} snapshot
 * @param {BootstrapTexts} current
 */
function isReusable(snapshot, current) {
  if (Date.now() - snapshot.usedAt > MAX_IDLE_MS || Date.now() - snapshot.createdAt > MAX_AGE_MS) return false;
  const currentLines = new Set([...listLessonLines(current), ...current.omittedLines]);
  return getUserText(snapshot) === getUserText(current) && listLessonLines(snapshot).every((it) => currentLines.has(it));
}

/**
 * Return the texts for a run, which are `current` unless the conversation already has a snapshot.
 * @param {string} sessionKey
 * @param {string | undefined} sessionId
 * @param {BootstrapTexts} current
 * @param {() => string | undefined} takeNote Called only for a new snapshot.
 * @returns {Snapshot}
 */
export function getSnapshot(sessionKey, sessionId, current, takeNote) {
  let snapshot = snapshots.get(sessionKey);
  if (!snapshot || snapshot.sessionId !== sessionId || !isReusable(snapshot, current)) {
    snapshot = { ...current, note: takeNote(), sessionId, createdAt: Date.now(), usedAt: 0 };
  }
  snapshot.usedAt = Date.now();
  snapshots.delete(sessionKey);
  snapshots.set(sessionKey, snapshot);
  if (snapshots.size > MAX_SNAPSHOT_COUNT) snapshots.delete([...snapshots.keys()][0]);
  return snapshot;
}

/** @param {string} sessionKey */
export const deleteSnapshot = (sessionKey) => snapshots.delete(sessionKey);
