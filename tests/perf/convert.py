"""Converting a checkpoint, beside copying its bytes."""

import json
import math
import os
import random
import shutil
import struct

from nightbench.checkpoints.config import read_architecture
from nightbench.checkpoints.layout import layout
from perf.ratios import interleaved, ratio_row, seconds, summary

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}


def _write_model(folder, layers):
    """TinyLlama's shapes, with random bytes for weights."""
    config = json.dumps({"model_type": "llama", "vocab_size": 32000, "num_hidden_layers": layers, **SIZES})
    header, end = {}, 0
    for part in (part for parts in layout(read_architecture(config.encode(), "")).values() for part in parts):
        start, end = end, end + 2 * math.prod(part.shape)
        header[part.name] = {"dtype": "BF16", "shape": part.shape, "data_offsets": [start, end]}
    folder.mkdir()
    (folder / "config.json").write_text(config)
    block, encoded = random.Random(0).randbytes(1 << 24), json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.writelines(block[: end - start] for start in range(0, end, len(block)))
    return end


def _peak_megabytes(project, folder):
    process = project.start("invoke", "convert", "--model", folder)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.stderr.read()
    return usage.ru_maxrss / 1e3


def measure(new_project):
    project = new_project()
    folder, copy = project.root / "model", project.root / "copy"
    size = _write_model(folder, layers=21)

    def from_rest(work):
        for path in (copy, folder / "model.pth"):
            path.unlink(missing_ok=True)
        os.sync()
        return seconds(work)

    def copy_bytes(durably):
        shutil.copyfile(folder / "model.safetensors", copy)
        with copy.open("rb") as file:
            return durably and os.fsync(file.fileno())

    figures = interleaved(
        9,
        ours=lambda: from_rest(lambda: project.invoke("convert", "--model", folder).expect(0, "converted")),
        copy=lambda: from_rest(lambda: copy_bytes(False)),
        synced=lambda: from_rest(lambda: copy_bytes(True)),
    )
    yield (
        f"{size / 1e9:.1f} GB: " + ", ".join(f"{name} {summary(values, ' s')}" for name, values in figures.items()),
        None,
    )
    yield ratio_row("the whole task over a copy", figures["ours"], figures["copy"], at_most=2)
    yield ratio_row(
        "over a copy that also reaches the disk, as ours does", figures["ours"], figures["synced"], at_most=2
    )
    peaks = {}
    for layers in (1, 28):
        shutil.rmtree(folder)
        size = _write_model(folder, layers)
        peaks[f"{size / 1e9:.2f} GB"] = _peak_megabytes(project, folder)
    shutil.rmtree(folder)
    text = ", ".join(f"{peak:.0f} MB for {name}" for name, peak in peaks.items())
    yield (
        f"peak memory: {text}; target at most 500 MB, and flat",
        max(peaks.values()) <= min(500, 1.25 * min(peaks.values())),
    )
