// A long-lived program that answers one JSON line per line. Whatever it does, a caller waits one deadline at most.
import readline from "node:readline";
import { Child, jsonLine } from "./child.js";
import { report } from "./shared.js";

const ANSWER_MS = 2000;
const START_MS = 4000;
const HUNG_MS = 20_000;
const LONGEST_REST_MS = 300_000;

export class Resident {
  #child;
  #waiting = new Map();
  #lastId = 0;
  #failures = 0;
  #readyBy = 0;
  #restUntil = 0;
  #overdue; // a timer, set while an answer is late

  constructor(name, command, onFailure, answerMs = ANSWER_MS) {
    this.answerMs = answerMs;
    this.onFailure = onFailure;
    this.name = name;
    this.command = command;
  }

  start() {
    if (this.#child || Date.now() < this.#restUntil) return;
    const child = (this.#child = new Child(this.name, this.command));
    const started = Date.now();
    this.#readyBy = started + START_MS;
    readline.createInterface({ input: child.process.stdout }).on("line", (line) => this.#hear(line));
    child.ended.then((cause) => this.#bury(child, cause, started));
    // A host process that is not the gateway must be free to exit, and the child then reads the end of its input.
    for (const handle of [child.process, ...child.process.stdio]) handle.unref();
  }

  stop() {
    this.#restUntil = Infinity;
    return this.#child?.stop();
  }

  /** Resolves to the answer, or to `{}` on any fault. */
  ask(request) {
    this.start();
    if (!this.#child) return {};
    const id = String(++this.#lastId);
    this.#child.process.stdin.write(jsonLine({ ...request, id }));
    if (this.#overdue) return {};
    return new Promise((resolve) => {
      // After the gateway has stalled, timers run before input is read, and the answer may already be in the pipe.
      const expire = () => setImmediate(() => this.#waiting.has(id) && this.#giveUp());
      const deadline = setTimeout(expire, Math.max(this.answerMs, this.#readyBy - Date.now()));
      this.#waiting.set(id, (answer) => {
        clearTimeout(deadline);
        this.#waiting.delete(id);
        resolve(answer);
      });
    });
  }

  #hear(line) {
    const answer = parse(line);
    if (!answer) return report(`${this.name} wrote a line that is not a JSON object.`);
    this.#readyBy = this.#failures = 0;
    this.#overdue = clearTimeout(this.#overdue);
    this.#child?.reportWarnings();
    if (answer.error) report(`${this.name}: ${answer.error}`);
    // A program that could not read a request cannot echo its id.
    const id = answer.error && !answer.id ? this.#waiting.keys().next().value : answer.id;
    this.#waiting.get(id)?.(answer.error ? {} : answer);
  }

  #giveUp() {
    report(`${this.name} did not answer in time. Turns go on without it until it does.`);
    this.#overdue ??= setTimeout(() => this.#child.kill(), HUNG_MS).unref();
    this.#release();
  }

  #release() {
    for (const settle of this.#waiting.values()) settle({});
  }

  #bury(child, cause, started) {
    const wasWell = !this.#overdue && (this.#readyBy === 0 || Date.now() - started > HUNG_MS);
    this.#child = undefined;
    this.#overdue = clearTimeout(this.#overdue);
    this.#release();
    if (child.stopped) return;
    this.lastFailure = cause ?? "ended by itself.";
    report(`${this.name} ${this.lastFailure}`);
    this.onFailure?.();
    // The first failure costs no wait. A program that keeps failing rests longer each time.
    this.#restUntil = Date.now() + Math.min(1000 * (2 ** this.#failures++ - 1), LONGEST_REST_MS);
    if (wasWell) this.start();
  }
}

function parse(line) {
  try {
    const value = JSON.parse(line);
    return value?.constructor === Object ? value : undefined;
  } catch {
    return undefined; // the caller reports it, without the line, which may be private
  }
}
