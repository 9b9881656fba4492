// Holds the conversation, and does what the user asks with it.

import { byId, setText } from "../dom.js";
import { keptInTab } from "../storage.js";
import { focusComposer, showBusy, startComposer } from "./composer.js";
import { followEnd } from "./follow.js";
import { generate } from "./generate.js";
import { newReply } from "./reply.js";
import { readSettings, showSettings } from "./settings.js";
import { describeState, ReplyTurn, userTurn } from "./turns.js";

const saved = keptInTab("conversation", []);
const list = byId("turns");
const scrollToEnd = followEnd(byId("scroller"), list);

const turns = [];
let latest = null; // the view of the last reply
let running = null; // an AbortController, while that reply is generated

const stop = () => running?.abort();
const save = () => saved.set(turns);

function add(turn) {
  turns.push(turn);
  if (turn.role === "user") return list.append(userTurn(turn));
  latest = new ReplyTurn(turn, { onContinue: run, onRegenerate: regenerate });
  list.append(latest.node);
}

/** A question that got no answer is left out, since many templates need the roles to alternate. */
function history(system) {
  const earlier = turns.slice(0, -2);
  const answered = earlier.filter(
    (turn, index) => (turn.role === "user" ? earlier[index + 1] : turn).content,
  );
  const messages = [...answered, turns.at(-2)].map(({ role, content }) => ({ role, content }));
  return system?.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}

async function run() {
  const [reply, view] = [turns.at(-1), latest];
  const { system, ...sampling } = readSettings();
  let frame = 0;

  function onChange() {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => view.show());
    // A screen reader gets the reply once, whole, and not token by token.
    const said = reply.ending ? `${reply.content} ${describeState(reply)}` : describeState(reply);
    setText(byId("announcer"), said);
  }

  running = new AbortController();
  showBusy(true);
  showSettings(false);
  focusComposer();
  scrollToEnd();
  try {
    await generate(reply, history(system), sampling, running.signal, onChange);
  } finally {
    running = null;
    view.show();
    showBusy(false);
    save();
  }
}

function send(content) {
  if (running) return;
  add({ role: "user", content });
  add(newReply());
  run();
}

function regenerate() {
  turns.pop();
  latest.node.remove();
  add(newReply());
  run();
}

function startOver() {
  stop();
  turns.length = 0;
  list.replaceChildren();
  save();
  showSettings(false);
  focusComposer();
}

startComposer({ onSend: send, onStop: stop });
byId("new-chat").addEventListener("click", startOver);
for (const example of byId("examples").children) {
  example.addEventListener("click", () => send(example.textContent));
}
// A phone may discard a hidden tab without another word.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);
for (const turn of saved.get()) {
  add(turn.role === "user" || turn.ending ? turn : { ...turn, ending: "stopped", notice: "" });
}
