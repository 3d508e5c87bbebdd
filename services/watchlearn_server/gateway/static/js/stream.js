// A step-control stream over HTTP. It buffers messages until they are durable, as the SDK does.

import { callWithRetry, generateRandomId, post, sleep } from "./api.js";

export const encodeFloat32 = (values) => btoa(String.fromCharCode(...new Uint8Array(new Float32Array(values).buffer)));

export function openStream(agent, role, signal) {
  const streamId = generateRandomId(16);
  let bufferedMessages = [];
  let lastSequence = 0;
  let durableSequence = 0;
  let isOpen = false;
  let queue = Promise.resolve();
  const postMessage = (message) => post(`control?agent=${encodeURIComponent(agent)}`, { streamId, ...message });

  async function sendPending() {
    let [reply, pending] = [{}, bufferedMessages.slice(-1)];
    if (!isOpen) {
      reply = await postMessage({ open: { ...role, resumeAfter: durableSequence } });
      pending = bufferedMessages.filter((message) => message.sequence > Number(reply.sequence ?? 0) || message.sequence === lastSequence);
    }
    isOpen = false;
    for (const message of pending) if (!reply.error) reply = await postMessage(message);
    isOpen = !reply.error;
    return reply;
  }

  async function sendWithRetry(message) {
    bufferedMessages.push({ ...message, sequence: ++lastSequence });
    for (let attempt = 0; ; attempt++) {
      const reply = await callWithRetry(sendPending, signal);
      if (!reply.error) {
        durableSequence = Math.max(durableSequence, Number(reply.durable ?? 0));
        bufferedMessages = bufferedMessages.filter((buffered) => buffered.sequence > durableSequence);
        return reply;
      }
      if (!["not_found", "unavailable"].includes(reply.error.code) || attempt > 20) throw new Error(reply.error.message);
      await sleep(500);
    }
  }

  const send = (message) => (queue = queue.then(() => sendWithRetry(message)));
  signal.addEventListener("abort", () => lastSequence && send({ close: {} }).catch(() => {}));
  return { send };
}
