// The box in which a message is written.

import { byId } from "../dom.js";

const message = byId("message");
const isTouch = matchMedia("(pointer: coarse)");

function fitHeight() {
  message.style.height = "";
  if (message.value) message.style.height = `${message.scrollHeight}px`;
}

/** On a touch screen the focus would bring up a keyboard over the reply. */
export function focusComposer() {
  if (!isTouch.matches) message.focus();
}

export function showBusy(isBusy) {
  const hadFocus = document.activeElement === byId(isBusy ? "send" : "stop");
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
  if (hadFocus) focusComposer();
}

export function startComposer({ onSend, onStop }) {
  const form = byId("composer");
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (byId("send").hidden || !message.value.trim()) return;
    onSend(message.value);
    message.value = "";
    fitHeight();
  });
  message.addEventListener("input", fitHeight);
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch.matches) return;
    event.preventDefault();
    form.requestSubmit();
  });
  byId("stop").addEventListener("click", onStop);
  byId("chat-view").addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) onStop();
  });
  focusComposer();
}
