// Keeps the end of a growing text in view, unless the reader has scrolled away from it.

const NEAR_END_PX = 24;

/** Returns a function that goes back to the end. */
export function followEnd(scroller, content) {
  let isFollowing = true;
  let lastTop = 0;

  function toEnd() {
    isFollowing = true;
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }

  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) isFollowing = true;
    else if (scrollTop < lastTop) isFollowing = false;
    lastTop = scrollTop;
  });
  const observer = new ResizeObserver(() => isFollowing && toEnd());
  observer.observe(content);
  observer.observe(scroller);
  return toEnd;
}
