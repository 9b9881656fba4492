// Splits Markdown into blocks, as plain data. A text that is cut off anywhere still parses.

const MAX_DEPTH = 12; // deeper quotes and lists stay text

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const isBlank = (line) => !line.trim();

/** The first line from `start` on that fails the test. */
function skip(lines, start, test) {
  let end = start;
  while (end < lines.length && test(lines[end], end)) end++;
  return end;
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  return cellsOf(lines[at + 1]).every((cell) => /^:?-+:?$/.test(cell));
}

function startsBlock(lines, at) {
  return (
    [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(lines[at])) ||
    startsTable(lines, at)
  );
}

// A reader gives the block that starts at a line and the line after that block, or nothing.

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.startsWith(fence) && /^(`+|~+)$/.test(line);
  const end = skip(lines, at + 1, (line) => !closes(line.trim()));
  const text = lines
    .slice(at + 1, end)
    .map((line) => dedent(line, indent.length))
    .join("\n");
  return [{ kind: "code", language, text }, end + 1];
}

function heading(lines, at) {
  const match = HEADING.exec(lines[at]);
  return match && [{ kind: "heading", level: match[1].length, text: match[2] }, at + 1];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [{ kind: "rule" }, at + 1];
}

function quote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  if (end === at) return null;
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [{ kind: "quote", blocks: parseLines(inner, depth + 1) }, end];
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const items = [];
  let match = first;
  while (match && Boolean(match[2]) === Boolean(first[2]) && !RULE.test(lines[at])) {
    const [marker, indent] = match;
    const end = skip(lines, at + 1, (line) => isBlank(line) || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    items.push(parseLines([lines[at].slice(marker.length), ...rest], depth + 1));
    at = end;
    match = ITEM.exec(lines[at] ?? "");
  }
  return [{ kind: "list", start: first[2], items }, at];
}

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const [head, dashes, ...rows] = lines.slice(at, end).map(cellsOf);
  const aligns = dashes.map((cell) =>
    !cell.endsWith(":") ? "" : cell[0] === ":" ? "center" : "right",
  );
  return [{ kind: "table", head, aligns, rows }, end];
}

function paragraph(lines, at) {
  const end = skip(lines, at + 1, (line, index) => !isBlank(line) && !startsBlock(lines, index));
  const text = lines
    .slice(at, end)
    .map((line) => dedent(line, indentOf(lines[at])))
    .join("\n");
  return [{ kind: "paragraph", text }, end];
}

function parseLines(lines, depth) {
  const readers =
    depth < MAX_DEPTH ? [code, heading, rule, quote, list, table, paragraph] : [paragraph];
  const blocks = [];
  let at = 0;
  while ((at = skip(lines, at, isBlank)) < lines.length) {
    let found;
    for (const reader of readers) found ||= reader(lines, at, depth);
    blocks.push(found[0]);
    at = found[1];
  }
  return blocks;
}

export const parseBlocks = (text) => parseLines(text.split(/\r?\n/), 0);
