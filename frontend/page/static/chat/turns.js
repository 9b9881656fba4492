// Shows the turns of a conversation.

import { copyButton } from "../copy.js";
import { element, iconButton, setText } from "../dom.js";
import { Prose } from "../markdown/prose.js";
import { Meter } from "./meter.js";
import { hasText } from "./reply.js";

const ENDINGS = { length: "The reply reached the token limit.", stopped: "Stopped." };

const speaker = (name) => element("h2", { class: "unseen" }, name);

export function userTurn({ content }) {
  const text = element("p", { dir: "auto" }, content);
  return element("article", { class: "user" }, speaker("You"), text);
}

export const describeState = (reply) => reply.notice || (ENDINGS[reply.ending] ?? "");

export class ReplyTurn {
  #reply;
  #summary = element("summary");
  #reasoning = new Prose();
  #fold = element("details", { class: "reasoning" }, this.#summary, this.#reasoning.node);
  #answer = new Prose();
  #notice = element("p");
  #meter = new Meter();
  #copy;
  #continue;
  #actions;

  constructor(reply, { onContinue, onRegenerate }) {
    this.#reply = reply;
    this.#copy = copyButton("Copy reply", () => reply.content);
    this.#continue = iconButton("continue", "Continue", onContinue);
    const regenerate = iconButton("regenerate", "Regenerate", onRegenerate);
    const ofLatest = element("span", { class: "of-latest" }, regenerate, this.#continue);
    this.#actions = element("div", { class: "actions" }, this.#copy, ofLatest);
    this.#answer.node.classList.add("answer");
    const footer = element("footer", {}, this.#meter.node, this.#actions);
    const parts = [speaker("Assistant"), this.#fold, this.#answer.node, this.#notice, footer];
    this.node = element("article", { class: "reply" }, parts);
    this.show();
  }

  show() {
    const reply = this.#reply;
    this.node.ariaBusy = !reply.ending;
    this.#fold.hidden = !reply.reasoning;
    setText(this.#summary, reply.content || reply.ending ? "Reasoning" : "Thinking…");
    this.#reasoning.show(reply.reasoning);
    this.#answer.show(reply.content);
    this.#notice.className = reply.ending === "error" ? "error" : "notice";
    setText(this.#notice, describeState(reply));
    this.#meter.show(reply);
    this.#actions.hidden = !reply.ending;
    this.#copy.hidden = !reply.content;
    this.#continue.hidden = reply.ending === "stop" || !hasText(reply);
  }
}
