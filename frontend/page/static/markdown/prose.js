// Shows a Markdown text that grows.
//
// The page has no build step and loads nothing from elsewhere, so a library could only run in the
// server. There markdown-it-py takes 1.0 s of the event loop to parse a reply of 1,000 tokens as it
// streams, or 0.14 s if it parses only the last block. Sending that reply takes about 0.01 s.

import { copyButton } from "../copy.js";
import { element } from "../dom.js";
import { parseBlocks } from "./blocks.js";
import { highlight } from "./highlight.js";
import { renderInline } from "./inline.js";

const LEVELS_ABOVE = 2; // the page's own headings

const RENDERERS = {
  paragraph: ({ text }) => element("p", { dir: "auto" }, renderInline(text)),
  rule: () => element("hr"),
  quote: ({ blocks }) => element("blockquote", {}, blocks.map(render)),
  heading: ({ level, text }) =>
    element(`h${Math.min(level + LEVELS_ABOVE, 6)}`, {}, renderInline(text)),

  list({ start, items }) {
    const children = items.map((blocks) => element("li", {}, blocks.map(render)));
    return start ? element("ol", { start }, children) : element("ul", {}, children);
  },

  code({ language, text }) {
    const caption = element(
      "figcaption",
      {},
      element("span", {}, language),
      copyButton("Copy code", () => text),
    );
    const code = element("code", {}, highlight(text, language));
    return element("figure", {}, caption, element("pre", { tabindex: 0 }, code));
  },

  table({ head, aligns, rows }) {
    const cell = (tag) => (text, column) =>
      element(tag, { class: aligns[column] ?? "" }, renderInline(text));
    const thead = element("thead", {}, element("tr", {}, head.map(cell("th"))));
    const tbody = element(
      "tbody",
      {},
      rows.map((cells) => element("tr", {}, cells.map(cell("td")))),
    );
    return element("div", { class: "wide", tabindex: 0 }, element("table", {}, thead, tbody));
  },
};

function render(block) {
  return RENDERERS[block.kind](block);
}

/** Blocks that have not changed keep their nodes, and so the reader's selection and focus. */
export class Prose {
  node = element("div", { class: "prose" });
  #text = "";
  #shown = [];

  show(text) {
    if (text === this.#text) return;
    const blocks = parseBlocks(text);
    const keys = blocks.map((block) => JSON.stringify(block));
    let numKept = 0;
    while (numKept < keys.length && keys[numKept] === this.#shown[numKept]) numKept++;
    for (const stale of [...this.node.children].slice(numKept)) stale.remove();
    for (const block of blocks.slice(numKept)) this.node.append(render(block));
    [this.#text, this.#shown] = [text, keys];
  }
}
