// Writes figures for people.

export const NONE = "–";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => WHOLE.format(value);
export const short = (value) => SHORT.format(value);
export const rate = (value) => (value > 0 && value < 100 ? value.toFixed(1) : count(value));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  if (ms < 59_950) return `${Number((ms / 1000).toPrecision(3))} s`;
  const minutes = Math.floor(Math.round(ms / 1000) / 60);
  const hours = Math.floor(minutes / 60);
  if (hours < 1) return `${minutes} min ${Math.round(ms / 1000) % 60} s`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} days`;
}

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 4);
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
