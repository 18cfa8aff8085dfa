"""Two ranks under torchrun write what one process writes. One launch does all the jobs, since it takes seconds."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from commands import python
from fill_helpers import noise, small_model
from paste_helpers import contents, put, write_sources
from tiny_networks import save_resnet

from fastfill import InputError
from fastfill.paste import fine_tuning, fingerprints, generate, generate_static

SOURCES = "objects", "backgrounds"
USUAL = {"model": "m.safetensors", "device": "cpu", "workers": 0}
PASTE = USUAL | {"size": (64, 48)}


def jobs(out, progress=None):
    options = PASTE | {"blend": "none,inpaint", "format": "yolo", "progress": progress}
    return {
        "shard": generate(*SOURCES, 7, f"{out}/shard", shard="2/3", **options),
        "begun": generate(*SOURCES, 1, f"{out}/whole", **options),  # which leaves a rank with nothing to do
        "whole": generate(*SOURCES, 6, f"{out}/whole", **options),
        "static": generate_static("frames", f"{out}/static", masks="masks", count=5, progress=progress, **USUAL),
    }


def as_rank(rank):
    events, read, digest_of = [], [], fingerprints.digest_of
    fingerprints.digest_of = lambda path: read.append(path) or digest_of(path)
    seen = {"results": jobs("two", events.append), "events": events, "read": len(read)}
    with pytest.raises(InputError) as refusal:
        generate("objects", f"copy{rank}", 2, "mixed", **PASTE)
    fine_tuning._SETTINGS["loss"] |= {"backbone": "resnet", "perceptual": [1.0], "projected": 0, "patch": 0}
    fine_tuning._SETTINGS["data"] |= {"size": 32, "workers": 0}
    generate("objects", "copy0", 2, "tuned", fine_tune=0.001, **PASTE)
    Path(f"rank{rank}").write_bytes(pickle.dumps(seen | {"refusal": str(refusal.value)}))


def test_two_ranks_write_what_one_process_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(write_sources(tmp_path))
    small_model().save("m.safetensors")
    save_resnet("resnet")
    Path("backgrounds/cut.jpg").write_bytes(b"\xff\xd8\xff")
    for index in range(4):
        put(f"frames/{index}.png", noise(48, 64, 3) // 2 + noise(48, 64, 3, seed=index) // 8)
        put(f"masks/{index}.png", noise(48, 64, seed=index) > 253)
        put(f"copy{index}/a.bmp", noise(48, 64, 3, seed=index))  # one name and one size, and other pixels
    python(__file__, ranks=2)
    first, second = (pickle.loads(Path(f"rank{rank}").read_bytes()) for rank in range(2))

    journals = [len(Path(f"two/whole/journal/{rank}-of-2.jsonl").read_text().split()) for rank in (1, 2)]
    shutil.move("two", "ranks")
    assert first["results"] == second["results"] == jobs("two") and contents("ranks") == contents("two")
    assert journals == [8, 4] and first["results"]["shard"].missing == 10
    faults = [fault for job in ("shard", "begun", "whole") for fault in first["results"][job].faults]
    assert sum("cut.jpg" in event.message for event in first["events"]) == len(faults) > 0
    assert first["events"] and first["read"] and not second["events"] and not second["read"]

    assert first["refusal"] == second["refusal"] and "contents of the backgrounds" in first["refusal"]
    assert not Path("mixed").exists()
    generate("objects", "copy0", 2, "given", **PASTE | {"model": "tuned/inpainter"})
    assert contents("tuned/images") == contents("given/images")


if __name__ == "__main__":
    as_rank(int(os.environ["RANK"]))
