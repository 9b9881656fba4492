// Colours comments, strings, numbers and keywords, in the languages that write them alike.

import { element } from "../dom.js";

const KEYWORDS = (
  "and as async await break case catch class const continue def del do done elif else enum except " +
  "export False false fi finally fn for from func function if impl import in is lambda let match " +
  "new None not null or pass private pub public raise return static struct switch then throw True " +
  "true try var void while with yield"
).replaceAll(" ", "|");

const STRING = /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n]){0,500}"|'(?:\\.|[^'\\\n]){0,500}'/.source;

function grammar(comment) {
  const words = String.raw`\b(?<number>\d[\w.]*)|\b(?<keyword>${KEYWORDS})\b`;
  return new RegExp(`(?<comment>${comment.source})|(?<string>${STRING})|${words}`, "g");
}

const GRAMMARS = [
  [/^(py|python|sh|bash|shell|ruby|toml)$/i, grammar(/(?<!\S)#.*/)],
  [
    /^(js|javascript|ts|typescript|json|c|cpp|c\+\+|csharp|java|go)$/i,
    grammar(/\/\/.*|\/\*[^]*?(?:\*\/|$)/),
  ],
];

export function highlight(text, language) {
  const [, pattern] = GRAMMARS.find(([names]) => names.test(language)) ?? [];
  const nodes = [];
  let end = 0;
  for (const { 0: source, index, groups } of pattern ? text.matchAll(pattern) : []) {
    const kind = Object.keys(groups).find((name) => groups[name]);
    nodes.push(text.slice(end, index), element("span", { class: kind }, source));
    end = index + source.length;
  }
  return [...nodes, text.slice(end)];
}
