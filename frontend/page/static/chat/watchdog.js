// Notices a stream that died while its tab was hidden, which a phone's browser never reports.

export const PING_INTERVAL_S = 1;

const DEAD_AFTER_MS = 3000;
const THAW_MS = 500; // for a tab that was frozen to read what came meanwhile

/** Watches until `signal` is aborted. Returns a function to call whenever bytes have come. */
export function watchStream(signal, onDead) {
  let heardAt = performance.now();
  let timer;

  /** Only bytes that come after `thawedAt` prove that the stream lives. */
  function check(thawedAt) {
    if (heardAt > thawedAt) return;
    const leftMs = heardAt + DEAD_AFTER_MS - performance.now();
    if (leftMs <= 0) onDead();
    else timer = setTimeout(() => check(thawedAt), leftMs);
  }

  function onVisibility() {
    clearTimeout(timer);
    if (!document.hidden) timer = setTimeout(() => check(performance.now()), THAW_MS);
  }

  document.addEventListener("visibilitychange", onVisibility, { signal });
  signal.addEventListener("abort", () => clearTimeout(timer));
  return () => (heardAt = performance.now());
}
