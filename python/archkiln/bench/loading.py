"""Times checkpoints.load on random layers of Qwen3-8B's shapes, and measures its memory.

python -m archkiln.bench.loading [--device cuda] [--blocks 36] [--formats gptq ...]
"""

import argparse
import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from archkiln.checkpoints import load

_SHAPES = ((6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288))
_FORMATS = ("comfyui", "nunchaku", "compressed-tensors", "gptq", "awq")


def _layer(format: str, n: int, k: int) -> dict[str, Tensor]:
    def words(*shape: int) -> Tensor:
        return torch.randint(2**31, shape, dtype=torch.int32)

    def floats(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.bfloat16)

    groups = k // 128
    if format == "comfyui":
        marker = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
        weight = words(n, k // 4).view(torch.int8)
        return {"weight": weight, "weight_scale": torch.rand(n, 1), "comfy_quant": marker}
    if format == "nunchaku":
        return {
            "qweight": words(n, k // 8).view(torch.int8),
            "wscales": floats(k // 64, n),
            "smooth_factor": floats(k),
            "proj_down": floats(k, 32),
            "proj_up": floats(n, 32),
        }
    if format == "compressed-tensors":
        shape = torch.tensor([n, k])
        return {
            "weight_packed": words(n, k // 8),
            "weight_scale": floats(n, groups),
            "weight_shape": shape,
        }
    qweight = words(k // 8, n) if format == "gptq" else words(k, n // 8)
    return {"qweight": qweight, "qzeros": words(groups, n // 8), "scales": floats(groups, n)}


def _write(folder: Path, format: str, blocks: int) -> None:
    layers = [_layer(format, *shape) for shape in _SHAPES]
    config = {"quantization_config": json.dumps({"quant_method": format, "bits": 4})}
    for block in range(blocks):
        tensors = {
            f"{block}.{i}.{part}": t for i, layer in enumerate(layers) for part, t in layer.items()
        }
        save_file(tensors, folder / f"model-{block + 1:05}-of-{blocks:05}.safetensors", config)


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _measure(folder: Path, blocks: int, device: str) -> tuple[float, int]:
    """Seconds, and the most memory held beyond the loaded model, on the device."""
    model = nn.Sequential(
        *(
            nn.Sequential(*(nn.Linear(k, n, False, "meta", torch.bfloat16) for n, k in _SHAPES))
            for _ in range(blocks)
        )
    )
    on_gpu = torch.zeros(1, device=device).is_cuda
    before, start = 0 if on_gpu else _resident("VmRSS"), time.perf_counter()
    load(model, folder, device=device, progress=False)
    if on_gpu:
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else _resident("VmHWM") - before
    return seconds, peak - sum(t.nbytes for t in (*model.parameters(), *model.buffers()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m archkiln.bench.loading", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--blocks", type=int, default=36)
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    given = parser.parse_args()
    print("| Format | GB | Seconds | Peak MB beyond the model |\n|---|---|---|---|")
    for format in given.formats:
        # A process of its own has a peak of its own.
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with TemporaryDirectory() as name, fresh:
            folder = Path(name)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
                writer.submit(_write, folder, format, given.blocks).result()
            size = sum(file.stat().st_size for file in folder.iterdir())
            seconds, extra = fresh.submit(_measure, folder, given.blocks, given.device).result()
        print(f"| {format} | {size / 1e9:.1f} | {seconds:.1f} | {extra / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
