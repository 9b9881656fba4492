"""How many pages a model's snapshots and windows take."""

from dataclasses import dataclass

from ...ipc.sequences import EngineInfo


@dataclass(frozen=True, slots=True)
class PoolShape:
    page_size: int
    part_size: int  # pages: of a state, or one for each window table; 0 if the model has neither
    window: int  # 0 without window tables
    window_span: int  # the most pages of tokens that a window touches

    @staticmethod
    def of(info: EngineInfo) -> "PoolShape":
        # A snapshot is never empty, so even a window of one token keeps the one before it.
        window = max(info.window, 2) if info.num_window_tables else 0
        part_size = info.snapshot_pages or info.num_window_tables
        return PoolShape(info.page_size, part_size, window, info.window_span)

    @property
    def growth(self) -> int:
        """The pages that a sequence takes at once as it decodes."""
        return 1 + (self.part_size if self.window else 0)

    def first_page(self, position: int) -> int:
        """Of the window of the token at `position`."""
        return max(position - self.window + 1, 0) // self.page_size

    def snapshot_size(self, position: int) -> int:
        if not self.window:
            return self.part_size
        return self.part_size * (-(-position // self.page_size) - self.first_page(position))

    def num_beside(self, num_pages: int, is_for_pin: bool) -> int:
        """What a sequence cannot run without, beside so many pages in table 0."""
        if self.window:
            return self.part_size * (min(num_pages, self.window_span) + 1)
        return self.part_size if is_for_pin else 0
