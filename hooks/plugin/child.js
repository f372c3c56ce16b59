// One Python process: starting it, learning why it ended, and ending it.
import { spawn } from "node:child_process";
import { report, shared, trace } from "./shared.js";

const STOP_GRACE_MS = 1000;
const STDERR_KEPT = 2000;

/** One JSON line. Half a surrogate pair, which the host leaves when it cuts text, is not valid in UTF-8. */
export const jsonLine = (value) =>
  `${JSON.stringify(value, (_, item) => (typeof item === "string" ? item.toWellFormed() : item))}\n`;

export class Child {
  #stderr = "";

  /** `ended` resolves to nothing after a clean exit, and otherwise to the cause. */
  constructor(name, [python, ...args]) {
    trace(`starting ${name}`);
    this.name = name;
    this.process = spawn(python, args, { cwd: shared.stateDir });
    (shared.children ??= new Set()).add(this);
    this.ended = new Promise((resolve) => {
      this.process.on("error", (error) => resolve(`cannot start: ${error.message}`));
      this.process.on("close", (code, signal) =>
        resolve(code === 0 ? undefined : `ended with ${signal ?? `code ${code}`}. ${this.#lastWords()}`.trim()),
      );
    }).finally(() => shared.children.delete(this));
    // A broken pipe means that the process is ending, which `ended` tells.
    this.process.stdin.on("error", (error) => trace(`${name}: ${error.message}`));
    this.process.stderr.setEncoding("utf8").on("data", (text) => {
      if (process.env.CLAWBACK_DEBUG) shared.api.logger.info(text.trimEnd());
      this.#stderr = (this.#stderr + text).slice(-STDERR_KEPT);
    });
  }

  #lastWords() {
    return this.#stderr.trim().split("\n").at(-1);
  }

  /** Pass on what a working program has warned of. */
  reportWarnings() {
    if (this.#stderr && !process.env.CLAWBACK_DEBUG) report(`${this.name}: ${this.#stderr.trim()}`);
    this.#stderr = "";
  }

  /** Close its input, which lets it finish its writes, and then insist. */
  async stop() {
    this.stopped = true;
    this.process.stdin.end();
    const insist = setTimeout(() => this.kill(), STOP_GRACE_MS);
    await this.ended;
    clearTimeout(insist);
  }

  kill() {
    this.process.kill("SIGKILL");
    // Its own children may hold the pipes open.
    this.process.stdout.destroy();
    this.process.stderr.destroy();
  }
}
