// The socket by which Clawback's programs use the host. It lies in a folder that only this user can enter.
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import os from "node:os";
import path from "node:path";
import { json } from "node:stream/consumers";
import { ourPath, paused, report, shared, trace, writePrivate } from "../shared.js";
import { OPERATIONS } from "./operations.js";

const LONGEST_SOCKET_PATH = 103; // bytes, on macOS

export async function openRoute() {
  fs.mkdirSync(ourPath(), { recursive: true });
  fs.chmodSync(ourPath(), 0o700);
  const fits = Buffer.byteLength(ourPath("gateway.sock")) <= LONGEST_SOCKET_PATH;
  const scratch = fits ? undefined : fs.mkdtempSync(path.join(os.tmpdir(), "clawback-"));
  const socket = path.join(scratch ?? ourPath(), "gateway.sock");
  fs.rmSync(socket, { force: true }); // a killed gateway leaves its socket
  const server = http.createServer(async (request, response) => response.end(JSON.stringify(await serve(request))));
  await once(server.listen(socket), "listening");
  server.on("error", (error) => report(`its socket failed: ${error.message}`));
  fs.chmodSync(socket, 0o600);
  shared.route = { server, scratch };
  writePrivate(ourPath("gateway.json"), { format: 1, socket });
}

export function closeRoute() {
  if (!shared.route) return;
  const { server, scratch } = shared.route;
  shared.route = undefined;
  fs.rmSync(ourPath("gateway.json"), { force: true });
  server.close();
  server.closeAllConnections();
  if (scratch) fs.rmSync(scratch, { recursive: true, force: true });
}

/** A failure is `{error, kind, status}`, where `kind` tells the client which error to raise. */
async function serve(request) {
  const name = request.url.slice(1);
  try {
    if (!Object.hasOwn(OPERATIONS, name)) throw new Error("this plugin has no such operation. Run `clawback install`");
    if (paused() && name !== "ping") return { error: "paused", kind: "paused" };
    trace(`route ${name}`);
    const fields = await json(request);
    const signal = AbortSignal.timeout(Math.ceil(fields.timeout * 1000));
    const late = once(signal, "abort").then(() => ({ error: `timed out after ${fields.timeout} s`, kind: "unknown" }));
    return await Promise.race([late, OPERATIONS[name](fields, signal)]);
  } catch (error) {
    return { error: error.message };
  }
}
