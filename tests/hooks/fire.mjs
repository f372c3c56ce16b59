// Load a hook as the host does, give it the events on stdin, and print them as it left them.
import { readFileSync } from "node:fs";

const { default: handler } = await import(process.argv[2]);
const events = JSON.parse(readFileSync(0, "utf8"));
for (const event of events) await handler(event);
console.log(JSON.stringify(events));
