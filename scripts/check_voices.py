"""Converts a Piper voice and both Kokoro files, and compares their speech with onnxruntime's.

python -m scripts.check_voices [STYLE.bin]

STYLE.bin is one of Kokoro's voice files, by default af_heart from its repository. Piper's noise is
turned off by its own input, so that two runs can be compared.
"""

import json
import sys
import timeit
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import moco_nb as mn
from tests.support import onnx_runner, tflite_runner

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SENTENCES = "həlˈoʊ wˈɜːld, ðɪs ɪz ɐ tˈɛst.", "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps.", "ɡˈʊd mˈɔːɹnɪŋ!"
LARGEST_GROWTH, LEAST_CORRELATION = 1.1, 0.97


def piper_feeds() -> list[list[np.ndarray]]:
    settings = Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json"))
    numbers = json.loads(settings.read_text("utf-8"))["phoneme_id_map"]
    rows = [[1, 0, *(n for sound in text for n in (*numbers[sound], 0)), 2] for text in SENTENCES]
    return [[np.array([row]), np.array([len(row)]), np.float32([0, 1, 0])] for row in rows]


def kokoro_feeds(style: str) -> list[list[np.ndarray]]:
    tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_text("utf-8"))
    rows = [[0, *map(tokenizer["model"]["vocab"].get, text), 0] for text in SENTENCES]
    styles = np.fromfile(style, np.float32).reshape(-1, 1, 256)
    return [[np.array([row]), styles[len(row) - 2], np.float32([1])] for row in rows]


def spectrogram(audio: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(audio.ravel(), 1024)[::200]
    return np.log(np.abs(np.fft.rfft(frames * np.hanning(1024))) + 1e-4)


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Of two log spectrograms. If one is longer, its extra frames are dropped where that is best.

    Each phoneme's length is rounded, so a last digit can make one a frame longer.
    """
    short, long = sorted([spectrogram(a), spectrogram(b)], key=len)
    extra = len(long) - len(short)
    choices = (
        np.delete(long, range(at, at + extra), 0) for at in range(len(short) if extra else 1)
    )
    return max(np.corrcoef(short.ravel(), each.ravel())[0, 1] for each in choices)


def spoken(run, feeds) -> tuple[list[np.ndarray], float]:
    """The audio, and the median time that all of it takes."""
    audio = [run(feed)[0] for feed in feeds]
    return audio, np.median(timeit.repeat(lambda: list(map(run, feeds)), repeat=5, number=1))


def check(path: Path, feeds: list[list[np.ndarray]]) -> bool:
    (wanted, usual), is_right = spoken(onnx_runner(str(path)), feeds), True
    for to, runner in (("tflite", tflite_runner), ("onnx", onnx_runner)):
        result = mn.convert(path, to=to)
        audio, seconds = spoken(runner(bytes(result)), feeds)
        growth, least = result.nbytes / path.stat().st_size, min(map(correlation, audio, wanted))
        lengths = [a.size - b.size for a, b in zip(audio, wanted)]
        print(
            f"{path.name} to {to}: {growth:.3f}x the size, {seconds / usual:.2f}x the time, least "
            f"correlation {least:.4f}, samples more {lengths}"
        )
        is_right &= growth <= LARGEST_GROWTH and least >= LEAST_CORRELATION
        is_right &= all(np.isfinite(each).all() for each in audio)
    return is_right


def main() -> int:
    style = sys.argv[1] if sys.argv[1:] else hf_hub_download(KOKORO, "voices/af_heart.bin")
    results = [check(Path(hf_hub_download(*PIPER)), piper_feeds())]
    for name in ("model", "model_quantized"):
        results.append(
            check(Path(hf_hub_download(KOKORO, f"onnx/{name}.onnx")), kokoro_feeds(style))
        )
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
