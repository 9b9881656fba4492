// The line under a reply: how far its prompt is computed, and then how fast it came.

import { element, setText } from "../dom.js";
import { count, counted, duration, percent, rate } from "../format.js";
import { numTokens, tokensPerSecond } from "./reply.js";

function figure(unit) {
  const value = element("b");
  const node = element("span", {}, value, ` ${unit}`);
  const show = (number, format) => {
    node.hidden = number === null;
    if (!node.hidden) setText(value, format(number));
  };
  return { node, show };
}

const BAR = { class: "bar", role: "progressbar", "aria-label": "Prompt" };

export class Meter {
  #cached = element("span", { class: "cached" });
  #computed = element("span", { class: "computed" });
  #bar = element("span", BAR, this.#cached, this.#computed);
  #words = element("span");
  #prompt = element("span", { class: "prompt" }, this.#bar, this.#words);
  #firstToken = figure("to first token");
  #speed = figure("tokens/s");
  #length = figure("tokens");
  #figures = [this.#firstToken.node, this.#speed.node, this.#length.node];
  node = element("div", { class: "meter" }, this.#figures, this.#prompt);

  show(reply) {
    const isPrefilling = reply.firstTokenMs === null && !reply.ending;
    this.node.classList.toggle("prefilling", isPrefilling);
    this.#firstToken.show(reply.firstTokenMs, duration);
    this.#speed.show(tokensPerSecond(reply), rate);
    this.#length.show(numTokens(reply) || null, count);
    this.#prompt.hidden = !reply.progress && (!isPrefilling || Boolean(reply.notice));
    this.#bar.hidden = !reply.progress;
    if (reply.progress) this.#showProgress(reply.progress, isPrefilling);
    else setText(this.#words, "Waiting for a turn…");
  }

  #showProgress({ total, cache, processed }, isPrefilling) {
    this.#cached.style.width = `${(100 * cache) / total}%`;
    this.#computed.style.width = `${(100 * (processed - cache)) / total}%`;
    const words = isPrefilling
      ? `Reading the prompt: ${count(processed)} of ${counted(total, "token")}, ${percent(cache / total)} cached`
      : `${count(cache)} of ${count(total)} prompt tokens cached`;
    setText(this.#words, words);
    this.#bar.ariaValueNow = Math.round((100 * processed) / total);
  }
}
