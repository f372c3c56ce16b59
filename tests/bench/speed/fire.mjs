// Give a hook's handler each event on stdin, and answer with a line when it returns.
import readline from "node:readline";

const { default: handler } = await import(process.argv[2]);
for await (const line of readline.createInterface({ input: process.stdin })) {
  await handler(JSON.parse(line));
  console.log("{}");
}
