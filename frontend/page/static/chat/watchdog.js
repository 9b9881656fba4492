// Notices a stream that died while its tab was hidden, which a phone's browser never reports.

export const PING_INTERVAL_S = 1;

const DEAD_AFTER_MS = 3000;
const THAW_MS = 500; // for a tab that was frozen to read what came meanwhile

export class Watchdog {
  #onDead;
  #heardAt = performance.now();
  #timer;

  constructor(onDead) {
    this.#onDead = onDead;
    document.addEventListener("visibilitychange", this.#onVisibility);
  }

  heard() {
    this.#heardAt = performance.now();
  }

  stop() {
    clearTimeout(this.#timer);
    document.removeEventListener("visibilitychange", this.#onVisibility);
  }

  #onVisibility = () => {
    clearTimeout(this.#timer);
    if (!document.hidden) this.#timer = setTimeout(() => this.#check(performance.now()), THAW_MS);
  };

  /** Only bytes that come after `thawedAt` prove that the stream lives. */
  #check(thawedAt) {
    if (this.#heardAt > thawedAt) return;
    const leftMs = this.#heardAt + DEAD_AFTER_MS - performance.now();
    if (leftMs <= 0) this.#onDead();
    else this.#timer = setTimeout(() => this.#check(thawedAt), leftMs);
  }
}
