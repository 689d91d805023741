"""Check natgrad's language models and adapters against transformers and peft, which must be installed.

It prints the largest difference of each comparison, and fails if one is too large.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import peft
import torch
import transformers
import tyro

import natgrad
from experiments.common import RESULTS, write_record
from natgrad.pretrained.peft import kernel_paths, write_adapter

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
_TEXT = "In 1925, Fisher wrote: “Statistical Methods for Research Workers”.\n\n  It sold for 15 shillings."
_DIALOGUE = [{"role": "user", "content": "Why is it blue?"}, {"role": "assistant", "content": "Scattering."}]
_TOLERANCE = 1e-3  # of a log-probability
_LONGER = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
_RANDOM = {
    "llama with linear rotary scaling and biases": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}
        | {"attention_bias": True, "mlp_bias": True},
    ),
    "llama 3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_LONGER,
            }
        },
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", **_LONGER}}),
}


def difference(ours: Any, theirs: Any, ids: np.ndarray) -> float:
    """The largest between the log-probabilities of two models."""
    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(ids[None]).long()).logits.log_softmax(-1).numpy()
    found = jax.nn.log_softmax(jax.jit(ours.model.outputs)(ours.params, natgrad.Batch(ids[None])))
    return float(np.abs(found - expected).max())


def compared(name: str | Path, scratch: Path) -> dict[str, float]:
    """The model itself, a random adapter that natgrad writes, and the same after peft has saved it."""
    lm = natgrad.pretrained.language_model(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids, rng = np.arange(40, dtype=np.int32) % 37, np.random.default_rng(0)
    if lm.files.has("tokenizer.json"):
        tokenizer, ids = transformers.AutoTokenizer.from_pretrained(name), lm.tokenizer.encode(_TEXT)
        assert ids.tolist() == tokenizer(_TEXT).input_ids and lm.tokenizer.end == tokenizer.eos_token_id
        if tokenizer.chat_template:
            assert lm.tokenizer.chat(_DIALOGUE) == tokenizer.apply_chat_template(_DIALOGUE, tokenize=False)
    result = {"model": difference(lm, theirs, ids)}
    lora = natgrad.LoRA(
        lm.model, lm.params, natgrad.Batch(ids[None]), where=list(kernel_paths(lm.params).values())
    )
    adapter = jax.tree.map(lambda x: rng.normal(0, 0.03, x.shape).astype("f"), lora.init(jax.random.key(0)))
    write_adapter(scratch, lm.files.address, lm.decoder, lm.params, adapter)
    theirs = peft.PeftModel.from_pretrained(theirs, scratch)
    merged = natgrad.pretrained.LanguageModel(lm.decoder, lora.merge(adapter), lm.files)
    result["adapter written by natgrad"] = difference(merged, theirs, ids)
    theirs.save_pretrained(scratch / "saved")
    result["adapter written by peft"] = difference(
        natgrad.pretrained.language_model(scratch / "saved"), theirs, ids
    )
    return result


def random_model(family: str, settings: dict[str, Any], folder: Path) -> Path:
    """A small one, which transformers saves in bfloat16 and in shards."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | settings)
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="20KB")
    return folder


def main(models: tuple[str, ...] = MODELS, out: Path = RESULTS / "finetuning") -> None:
    """Compare `models`, and a small random model of each kind that they leave out."""
    results = {}
    for name in (*_RANDOM, *models):
        with tempfile.TemporaryDirectory() as scratch, jax.default_matmul_precision("highest"):
            source = random_model(*_RANDOM[name], Path(scratch) / "model") if name in _RANDOM else name
            results[name] = compared(source, Path(scratch))
        print(name, json.dumps(results[name]))
    write_record(
        "agreement", {"differences": results}, directory=out, packages=("torch", "transformers", "peft")
    )
    if not np.max([list(x.values()) for x in results.values()]) < _TOLERANCE:
        raise SystemExit(f"A log-probability differs by more than {_TOLERANCE}.")


if __name__ == "__main__":
    tyro.cli(main)
