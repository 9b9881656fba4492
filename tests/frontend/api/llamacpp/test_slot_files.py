import asyncio
import stat
from pathlib import Path

from stoker.frontend.api.llamacpp.slot_files import SlotFiles

OLD_FILE = Path(__file__).parents[3] / "engine/cache/tiers/disk/version-1/export.safetensors"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_first_releases_slot_files_become_private_and_other_files_are_left(tmp_path):
    ours, other = tmp_path / "talk.bin", tmp_path / "notes.txt"
    for path, data in (ours, OLD_FILE.read_bytes()), (other, b"notes"):
        path.write_bytes(data)
        path.chmod(0o644)

    async def tidy():
        await SlotFiles(tmp_path, None).tidy()

    asyncio.run(tidy())
    assert (mode_of(ours), mode_of(other)) == (0o600, 0o644)
    assert ours.read_bytes() == OLD_FILE.read_bytes()
