// The report as a tab of the Control UI. The gateway authenticates each request, and `clawback report` renders it.
import { installation, report, sharedMap } from "./shared.js";

/**
 * @typedef {import("node:http").IncomingMessage} Request
 * @typedef {import("node:http").ServerResponse} Response
 * @typedef {{status: number, type: string, body: string}} Page
 * @typedef {(program: string, args: string[], agent: string) => Promise<{output: string, cause?: string}>} RunProgram
 */

const ROUTE_PATH = "/plugins/clawback/report";
const AGENT_ID_PATTERN = /^\w[\w-]{0,63}$/;

/**
 * @param {any} api The plugin API.
 * @param {RunProgram} runProgram
 */
export function registerReportTab(api, runProgram) {
  api.registerHttpRoute({ path: ROUTE_PATH, auth: "gateway", handler: handleRequest.bind(null, runProgram) });
  api.session?.controls?.registerControlUiDescriptor({
    surface: "tab",
    id: "report",
    slug: "clawback",
    label: "Clawback",
    description: "What your agents have learned and done, and what waits for you.",
    icon: "brain",
    group: "agent",
    path: ROUTE_PATH,
    requiredScopes: ["operator.read"],
  });
}

/**
 * @param {RunProgram} runProgram
 * @param {Request} request
 * @param {Response} response
 */
async function handleRequest(runProgram, request, response) {
  const { status, type, body } = await getPage(runProgram, request).catch((error) => {
    report(`cannot render the report: ${error.message}`);
    return buildErrorPage(500, "The report could not be made. Run `clawback doctor`.");
  });
  response.writeHead(status, {
    "Content-Type": `${type}; charset=utf-8`,
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
  });
  response.end(body);
  return true;
}

/**
 * @param {RunProgram} runProgram
 * @param {Request} request
 * @returns {Promise<Page>}
 */
async function getPage(runProgram, request) {
  if (request.method !== "GET" && request.method !== "HEAD") return buildErrorPage(405, "The report is read-only.");
  const record = installation();
  if (!record) return buildErrorPage(503, "Clawback is not installed. Run `clawback install`.");
  const requestedAgent = new URL(request.url ?? "", "http://localhost").searchParams.get("agent");
  const agent = requestedAgent ?? Object.keys(record.agents ?? {})[0] ?? "main";
  if (!AGENT_ID_PATTERN.test(agent)) return buildErrorPage(404, "There is no such agent.");
  // Concurrent requests for one agent share a process.
  const pendingPages = sharedMap("reportPages");
  if (!pendingPages.has(agent)) {
    pendingPages.set(agent, renderPage(runProgram, agent).finally(() => pendingPages.delete(agent)));
  }
  return pendingPages.get(agent);
}

/**
 * @param {RunProgram} runProgram
 * @param {string} agent
 * @returns {Promise<Page>}
 */
async function renderPage(runProgram, agent) {
  const { output, cause } = await runProgram("cli", ["report", "--tab"], agent);
  if (!cause) return { status: 200, type: "text/html", body: JSON.parse(output).html };
  return buildErrorPage(500, `The report could not be made: its program ${cause}`);
}

/**
 * @param {number} status
 * @param {string} body
 * @returns {Page}
 */
function buildErrorPage(status, body) {
  return { status, type: "text/plain", body };
}
