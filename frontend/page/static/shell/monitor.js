// Polls the server for everyone who shows its state.

import { expectFailure, read } from "../api.js";

const POLL_MS = 1000;

const listeners = [];

/** The listener gets `stats` if they could be read, and `problem` unless all is well. */
export function onPoll(listener) {
  listeners.push(listener);
}

async function poll() {
  const [health, stats] = await Promise.allSettled([read("health"), read("v1/stats")]);
  const [unhealthy, unread] = [health, stats].map(({ reason }) => reason && expectFailure(reason));
  const problem = unread?.status === 401 ? unread : (unhealthy ?? unread);
  for (const listener of listeners) listener({ stats: stats.value, problem });
}

function keepPolling() {
  poll().finally(() => setTimeout(keepPolling, POLL_MS));
}

keepPolling();
