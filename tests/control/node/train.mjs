// A client that depends only on control.proto. The observation is -1 or 1, and the reward is 1 if the
// action matches its sign.
import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const { WATCHLEARN_URL: url, WATCHLEARN_TOKEN: token } = process.env;
const name = process.argv[2];
const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };

const spaces = { observation: { shape: [1] }, action: { n: 2 } };
const body = JSON.stringify({ name, spaces, settings: { algorithm: "dqn" } });
const response = await fetch(`${url}/v1/agents`, { method: "POST", headers, body });
if (!response.ok) throw new Error(await response.text());
const { port } = await (await fetch(`${url}/v1/control`, { headers })).json();

const proto = fileURLToPath(new URL("../../../proto/watchlearn/v1/control.proto", import.meta.url));
const { Control } = grpc.loadPackageDefinition(loader.loadSync(proto)).watchlearn.v1;
const client = new Control(`${new URL(url).hostname}:${port}`, grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
metadata.set("authorization", headers.authorization);

async function runEpisodes(environments, episodes, frozen) {
  const call = client.Stream(metadata);
  const replies = call[Symbol.asyncIterator]();
  let sequence = 0;
  async function sendRequest(request) {
    call.write({ sequence: sequence++, ...request });
    const { value: reply } = await replies.next();
    if (reply.error) throw new Error(reply.error.message);
    return reply;
  }
  await sendRequest({ streamId: randomUUID(), open: { drive: { agent: name, environments, frozen } } });
  let correctCount = 0;
  for (let episode = 0; episode < episodes; episode++) {
    const signs = Array.from({ length: environments }, (_, i) => ((i + episode) % 3 ? 1 : -1));
    const observations = Buffer.from(Float32Array.from(signs).buffer);
    const repeatStatus = (status) => signs.map(() => status);
    const { actions } = await sendRequest({ step: { statuses: repeatStatus("STATUS_START"), observations } });
    const rewards = signs.map((sign, i) => Number(actions[i] === Number(sign > 0)));
    await sendRequest({ step: { statuses: repeatStatus("STATUS_TERMINATED"), observations, rewards } });
    correctCount += rewards.reduce((a, b) => a + b);
  }
  await sendRequest({ close: {} });
  call.end();
  return correctCount;
}

await runEpisodes(16, 200, false);
console.log(JSON.stringify({ correct: await runEpisodes(10, 10, true) }));
client.close();
