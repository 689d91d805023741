"""Fine-tuning within a KL budget: `natgrad.finetune`, `natgrad.LoRA`, and the job of `natgrad finetune`."""

from natgrad.finetuning.sketch import FisherSketch
from natgrad.finetuning.tuning import Tuned

__all__ = ["FisherSketch", "Tuned"]
