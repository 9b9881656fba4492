"""Finds stop strings in text that arrives piece by piece."""


class StopFinder:
    """Holds back the end of the text for as long as it could become a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.held = ""
        self.found: str | None = None
        self._stops = stops
        self._initials = {stop[0] for stop in stops}

    def feed(self, piece: str) -> str:
        """The text that is now safe to show. Not to be called once a stop is `found`."""
        if not self.held and self._initials.isdisjoint(piece):
            return piece
        text = self.held + piece
        # The stop that ends first wins, so the result does not depend on how the text was cut.
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop)) >= 0
        ]
        if matches:
            _, start, self.found = min(matches)
            self.held = ""
        else:
            start = self._first_possible_start(text)
            self.held = text[start:]
        return text[:start]

    def _first_possible_start(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
