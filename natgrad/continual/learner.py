"""A network at work on a stream: its batches, its heads, and the models that losses and Fishers take."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from natgrad.checks import PyTree
from natgrad.continual.networks import make_network
from natgrad.continual.networks.network import BoundNetwork, NetworkState
from natgrad.continual.networks.pretrained import has_fixed_features
from natgrad.continual.settings import Settings, head_count
from natgrad.continual.streams import TaskView, augment, shown
from natgrad.likelihoods import Categorical, Gaussian
from natgrad.model import Batch, Model
from natgrad.pretrained import Backbone

EXCLUDED = -1e9  # the score of a class that is ruled out; it is finite, so that only a divergence is not
_CPU_ROWS, _ACCELERATOR_ROWS = 512, 4096  # in one call, outside training


class Examples(NamedTuple):
    """Examples as the data set stores them: images are uint8, and not yet permuted, rotated or cropped.

    Attributes:
        inputs: [n, ...].
        labels: The data set's classes [n], or the targets [n, width] of a regression.
        tasks: The task of each [n], or one task for all.
    """

    inputs: Any
    labels: Any
    tasks: Any


class Context(NamedTuple):
    """The context of the runner's batches.

    Attributes:
        task: One for all rows, or one for each.
        key: The network's random key in training, and else None.
        network: The network's state.
        allowed: bool [tasks, width], the outputs that count in each task; or None for all.
    """

    task: Any
    key: Any
    network: NetworkState | None
    allowed: Any


class _WithTasks(NamedTuple):
    """Inputs whose tasks are cut into rows with them."""

    x: Any
    tasks: Any


class Learner:
    """What strategies share.

    Attributes:
        settings: Those of the run, with the stream and the number of tasks filled in.
        heads: The number of heads: one a task in the task scenario, and else one.
        width: The outputs of one head.
        squared: Whether the loss is squared. The targets of classes are then one-hot.
        model: The network with each row's head, as a `natgrad.Model`.
        feature_model: The features, as the mean of a unit Gaussian. Its Fisher measures their drift.
    """

    def __init__(
        self,
        settings: Settings,
        network: BoundNetwork,
        width: int,
        example: Any,
        *,
        squared: bool,
        chunk: int | None,
    ) -> None:
        self._chunk = chunk or (_CPU_ROWS if jax.default_backend() == "cpu" else _ACCELERATOR_ROWS)
        self.settings, self.network, self.width, self.example = settings, network, width, example
        self.heads = head_count(settings)
        self.squared = squared or settings.regression
        likelihood = Gaussian() if self.squared else Categorical()
        self.model, self.feature_model = Model(self._apply, likelihood), Model(self._features, Gaussian())
        self._head_model = Model(lambda outputs, _, context: self._select(outputs, context), likelihood)
        self._batch_of_rows, self._outputs = jax.jit(self._batch), jax.jit(self._allowed_outputs)
        self._feature_values = jax.jit(self.feature_model.outputs)

    def init(self, seed: int) -> tuple[PyTree, NetworkState]:
        """The parameters and the network's state at the start."""
        return self.network.init(jax.random.key(seed))

    @functools.cached_property
    def shapes(self) -> tuple[PyTree, NetworkState]:
        """The shapes of what `init` gives."""
        return jax.eval_shape(lambda: self.init(0))

    def forward(self, params: PyTree, batch: Batch) -> tuple[jax.Array, NetworkState]:
        """The outputs of all heads [B, heads · width], and the network's new state."""
        outputs, network = self.network.apply(params, batch.context.network, batch.inputs, batch.context.key)
        shape, wanted = getattr(outputs, "shape", type(outputs)), (len(batch.inputs), self.heads * self.width)
        if shape != wanted:
            raise ValueError(
                f"The network gave logits {shape}, not {wanted}. "
                "End it in a layer with as many outputs as network(outputs) is given."
            )
        return outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32)), network

    def loss(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        """The mean negative log-likelihood of the batch's targets, from the outputs of all heads."""
        return self._head_model.loss(outputs, batch._replace(context=batch.context._replace(network=None)))

    def outputs(self, params: PyTree, batch: Batch) -> jax.Array:
        """The outputs [B, width] of each row's head. It is compiled."""
        return self._outputs(params, batch)

    def features(self, params: PyTree, batch: Batch) -> jax.Array:
        """The inputs [B, d] of the last layer. It is compiled."""
        return self._feature_values(params, batch)

    def batch(self, network: NetworkState, examples: Examples, view: TaskView, key: Any = None) -> Batch:
        """`examples` as their tasks show them. With a `key` they are augmented, and the network trains."""
        return with_context(self._batch(examples, view, key), network=network)

    def batches(
        self, network: NetworkState, examples: Examples, view: TaskView, most: int | None = None
    ) -> Iterator[Batch]:
        """The `examples` of one task in batches of one shape, with at `most` that many rows.

        The last is filled up with rows of weight zero.
        """
        size = min(self._chunk, most or self._chunk)
        for start in range(0, len(examples.inputs), size):
            own = np.arange(start, min(start + size, len(examples.inputs)))
            rows = np.resize(own, size)
            batch = self._batch_of_rows(
                Examples(examples.inputs[rows], examples.labels[rows], examples.tasks), view
            )
            yield with_context(
                batch._replace(weights=np.float32(np.arange(size) < len(own))), network=network
            )

    def separable(self, batch: Batch, network: NetworkState) -> Batch:
        """`batch` with rows that do not depend on each other, as a curvature needs them.

        A network with a state of its own leaves training, so BatchNorm takes its running statistics.
        """
        if jax.tree.leaves(network.own):
            batch = with_context(batch, key=None, network=network)
        if jnp.ndim(tasks := batch.context.task):
            batch = with_context(batch._replace(inputs=_WithTasks(batch.inputs, tasks)), task=None)
        return batch

    def _batch(self, examples: Examples, view: TaskView, key: Any = None) -> Batch:
        x, targets = shown(examples.inputs, view, examples.tasks), examples.labels
        if key is not None:
            x = augment(jax.random.fold_in(key, 2), x, self.settings.augment)
        if not self.settings.regression:
            targets = view.labels[examples.tasks, targets]
            targets = jax.nn.one_hot(targets, self.width) if self.squared else targets
        allowed = view.outputs if self.heads > 1 and not self.settings.regression else None
        return Batch(x, targets, context=Context(examples.tasks, key, None, allowed))

    def _apply(self, params: PyTree, x: Any, context: Context) -> jax.Array:
        if isinstance(x, _WithTasks):
            x, context = x.x, context._replace(task=x.tasks)
        return self._select(self.forward(params, Batch(x, context=context))[0], context)

    def _features(self, params: PyTree, x: Any, context: Context) -> jax.Array:
        assert self.network.features is not None
        return self.network.features(params, context.network, x)

    def _select(self, outputs: jax.Array, context: Context) -> jax.Array:
        if self.heads > 1:
            chosen = jax.nn.one_hot(context.task, self.heads, dtype=bool)[..., None]
            outputs = jnp.where(chosen, outputs.reshape(len(outputs), self.heads, self.width), 0).sum(1)
        return outputs if self.squared else _only_allowed(outputs, context)

    def _allowed_outputs(self, params: PyTree, batch: Batch) -> jax.Array:
        return _only_allowed(self.model.outputs(params, batch), batch.context)


def learner_maker(
    settings: Settings, width: int, example: Any, own: Callable[..., Any] | None, backbone: Backbone | None
) -> Callable[[Any], Learner]:
    """A function from a method to its learner. Methods share one where they can, and so its compiled code."""
    inside = None if has_fixed_features(settings) else backbone
    outputs = width * head_count(settings)

    @functools.cache
    def network(bare: bool) -> BoundNetwork:
        chosen = dataclasses.replace(settings, hidden=(), freeze=()) if bare else settings
        return make_network(chosen, outputs, own, example, inside)

    @functools.cache
    def learner(bare: bool, squared: bool) -> Learner:
        # A backbone's activations are large, so it sees no more rows at once than in training.
        chunk = None if inside is None else settings.batch_size
        return Learner(settings, network(bare), width, example, squared=squared, chunk=chunk)

    # Dense layers that nothing trains would only spoil a backbone's features.
    pretrained = backbone is not None and own is None
    return lambda method: learner(pretrained and method.frozen is True, method.loss == "squared")


def padded_size(*parts: Sized) -> int:
    """The least power of two that holds any of `parts`: few shapes to compile, and little padding."""
    return 1 << (max(map(len, parts)) - 1).bit_length()


def _only_allowed(outputs: jax.Array, context: Context) -> jax.Array:
    if context.allowed is None:
        return outputs
    return jnp.where(jnp.asarray(context.allowed)[context.task], outputs, EXCLUDED)


def with_context(batch: Batch, **changes: Any) -> Batch:
    return batch._replace(context=batch.context._replace(**changes))
