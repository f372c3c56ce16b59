// The gateway's own methods. Its in-process route is for bundled plugins only, so we use the client in its SDK.
const sdk = () => import("openclaw/plugin-sdk/gateway-runtime");

export async function rpc(method, params, seconds = 10) {
  const { callGatewayFromCli } = await sdk();
  return callGatewayFromCli(method, { json: true, timeout: String(Math.ceil(seconds * 1000)) }, params);
}

/** Whether the gateway answered with a refusal, as opposed to not answering. */
export const wasRefused = async (error) => (await sdk()).isGatewayClientRequestError(error);
