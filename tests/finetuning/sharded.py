"""Run as a script by test_finetune.py, since the number of devices is fixed when JAX starts."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    import natgrad
    import tests.conftest  # noqa: F401
    from tests.finetuning.test_finetune import LINEAR, OLD, TRAIN, WEIGHT

    by_rows = NamedSharding(jax.make_mesh((2, 2), ("data", "model")), PartitionSpec("model"))
    results = [
        natgrad.finetune(LINEAR, weight, TRAIN, keep=natgrad.Batch(OLD), rank=2).params
        for weight in (WEIGHT, jax.device_put(WEIGHT, by_rows))
    ]
    assert len(results[0].devices()) == 1 and results[1].sharding == by_rows
    np.save(sys.argv[1], results)
