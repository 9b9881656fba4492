import logging
import os
import re

from stoker.launcher.log import MAX_WAITING_LINES, BackgroundHandler


def test_a_full_pipe_drops_lines_instead_of_blocking_and_then_says_so():
    reading, writing = os.pipe()
    handler, num_lines = BackgroundHandler(writing), 2 * MAX_WAITING_LINES
    for number in range(num_lines):  # far more than a pipe holds
        handler.emit(logging.makeLogRecord({"msg": f"{number:100}"}))
    handler.finish()
    kept = []
    with os.fdopen(reading) as pipe:
        while not (notice := re.search(r"(\d+) lines were dropped", line := pipe.readline())):
            kept.append(int(line))
    handler._writer.join()
    os.close(writing)
    assert kept == sorted(kept)
    assert len(kept) >= MAX_WAITING_LINES
    assert 0 < int(notice[1]) <= num_lines - len(kept)
