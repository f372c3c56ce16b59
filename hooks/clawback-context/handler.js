import { existsSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { hook, readJson } from "../clawback-sweep/hook.js";
import { deleteSnapshot, getSnapshot } from "./snapshots.js";

const REMINDER = "SELF_IMPROVEMENT_REMINDER.md";
const LESSONS = "CLAWBACK_LESSONS.md";
const reminder = readFileSync(new URL("reminder.md", import.meta.url), "utf8").trim();

/** Replace our earlier copies of a file. Someone else's file at that path stays, and ours is left out. */
function place(files, name, path, content) {
  const there = files.filter((file) => file?.path === path);
  if (there.some((file) => !String(file.content).startsWith("<clawback>"))) return;
  for (const file of there) files.splice(files.indexOf(file), 1);
  const text = content();
  if (text) files.push({ name, path, content: text, missing: false, virtual: true });
}

/** The note, if it has a showing left and the log is as it was when the note was written. This uses up one. */
function takeNote(note, folder) {
  if (!note || Date.now() > Date.parse(note.until)) return undefined;
  if (String(statSync(note.log, { bigint: true, throwIfNoEntry: false })?.mtimeNs) !== note.log_modified) return undefined;
  const tally = join(folder, "triage-shown");
  const [id, marks = ""] = existsSync(tally) ? readFileSync(tally, "utf8").split(" ") : [];
  const shown = id === note.id ? marks.length : 0;
  if (shown >= note.turns) return undefined;
  writeFileSync(tally, `${note.id} ${"|".repeat(shown + 1)}`);
  return note.text;
}

const EVENTS = /^(agent:bootstrap|command:(new|reset)|session:(auto-reset|compact:after))$/;

export default hook("clawback-context", EVENTS, (event, log) => {
  const { bootstrapFiles, workspaceDir, sessionId } = event.context;
  const session = String(event.sessionKey ?? event.context.sessionKey);
  if (event.type !== "agent") return [session, `${session} light`].forEach(deleteSnapshot);
  if (!Array.isArray(bootstrapFiles)) return;
  const folder = workspaceDir && join(workspaceDir, ".clawback");
  const briefing = folder && log.attempt(() => readJson(join(folder, "briefing.json")));
  const files = [...bootstrapFiles]; // the host may keep its list for later runs

  // A group or a run of ours is no place for housekeeping, and the host drops the note's file from scheduled jobs.
  const isDirect = !/:(group|channel|cron|hook):|^agent:[^:]+:clawback-/.test(session);
  // The reminder asks the agent to write to disk, which an incognito or hidden session must not do.
  const hasReminder = !/:(subagent|internal-session-effects):|:dashboard:incognito-/.test(session);
  const agentsIndex = files.findIndex((file) => file?.name === "AGENTS.md" && file.path !== LESSONS);
  const current = {
    agentsText: files[agentsIndex]?.content ?? "",
    lessons: briefing?.lessons ?? "",
    omittedLines: briefing?.omitted_lines ?? [],
  };
  const getNote = () => (isDirect && hasReminder ? log.attempt(() => takeNote(briefing?.note, folder)) : undefined);
  // A heartbeat with a light context has no AGENTS.md, and must not replace its session's snapshot.
  const snapshot = getSnapshot(agentsIndex < 0 ? `${session} light` : session, sessionId, current, getNote);

  if (snapshot.agentsText !== current.agentsText) files[agentsIndex] = { ...files[agentsIndex], content: snapshot.agentsText };
  if (hasReminder) place(files, REMINDER, REMINDER, () => [reminder, snapshot.note].filter(Boolean).join("\n"));
  // Only a file of this name reaches scheduled jobs and subagents.
  place(files, "AGENTS.md", LESSONS, () => snapshot.lessons);

  event.context.bootstrapFiles = files;
  const ours = files.filter((file) => file?.path === REMINDER || file?.path === LESSONS);
  log.trace(`${session}: ${ours.map((file) => `${file.path} (${file.content?.length} characters)`).join(", ") || "nothing"}`);
});
