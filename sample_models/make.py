"""Make the named samples, or all: as ProgramDesc under Paddle 2, as PIR under Paddle 3."""

import sys
from pathlib import Path

import inference_samples
import training_samples

SAMPLES = {
    "cnn": inference_samples.cnn,
    "transformer": inference_samples.transformer,
    "loop": inference_samples.loop,
    "ctr": training_samples.ctr,
    "ads": training_samples.ads,
    "cnn_train": training_samples.cnn_train,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SAMPLES:
        SAMPLES[name](Path(__file__).parent / name)
