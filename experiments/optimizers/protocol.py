"""What is run on each problem, and the targets."""

from typing import NamedTuple

from experiments.optimizers.optimizers import Setting


class Protocol(NamedTuple):
    title: str
    steps: int  # of Adam and Muon
    budgets: tuple[int, ...]  # of kfac
    adam: Setting  # where each peer's search starts
    muon: Setting
    targets: tuple[float, float] | None = None  # how many times sooner than Muon and than Adam
    trial_steps: int | None = None  # of a peer's trials, if fewer than `steps`
    figures: tuple[str, str] = ("validation_loss", "test_loss")  # one chooses settings, and one is compared
    goal: float | None = None  # a fixed figure to reach, for which the peers too run at several budgets
    timed_steps: int = 128  # of the runs that give the seconds

    def budgets_of(self, optimizer: str) -> tuple[int, ...]:
        if optimizer == "kfac":
            return self.budgets
        doublings = (6 if optimizer == "adam" else 4) if self.goal else 1
        return tuple(self.steps * 2**i for i in range(doublings))


_TRAINING = ("train_error", "train_error")
CPU = {
    "autoencoder": Protocol(
        "Autoencoder",
        2000,
        (125, 250, 500, 1000, 2000),
        Setting(0.008),
        Setting(0.03, 0.95, 0.06),
        (2, 4),
        figures=_TRAINING,
        timed_steps=448,
    ),
    "cnn": Protocol("CNN", 500, (125, 250, 500), Setting(0.008), Setting(0.02, 0.9, 0.01), (1.2, 2)),
    "transformer": Protocol(
        "Transformer, width 128", 300, (75, 150, 300), Setting(0.008), Setting(0.04, 0.9, 0.08), (1.3, 1.8)
    ),
    "wide_transformer": Protocol(
        "Transformer, width 256",
        200,
        (50, 100, 200),
        Setting(0.002),
        Setting(0.02, 0.8, 0.08),
        (1, 1.5),
        100,
        timed_steps=48,
    ),
    "resnet": Protocol("ResNet", 200, (50, 100, 200), Setting(0.016), Setting(0.04, 0.8, 0.04)),
    "vit": Protocol("Vision transformer", 200, (50, 100, 200), Setting(0.004), Setting(0.02, 0.8, 0.02)),
}
GPU = {
    name: protocol._replace(steps=1000, budgets=(250, 500, 1000), trial_steps=None, timed_steps=448)
    for name, protocol in CPU.items()
} | {
    "autoencoder": CPU["autoencoder"]._replace(
        steps=500, budgets=(250, 500, 1000, 2000), targets=(1.5, 3), trial_steps=2000, goal=1.8
    )
}
TINY = {
    "bigrams": Protocol("Bigrams", 100, (50, 100), Setting(0.25), Setting(0.25, 0.9, 0.25), timed_steps=16)
}

# Runs outside the race: the problem, the optimizer, its steps, and the setting that a search found for it.
OTHERS = [
    ("autoencoder", "sgd", 2000, Setting(0.02)),
    ("autoencoder", "kfac-jax", 500, Setting()),
    ("autoencoder", "natural_gradient", 500, Setting()),
    ("poisson", "sgd", 10000, Setting(0.008)),
    ("poisson", "adam", 10000, Setting(0.08)),
    ("poisson", "muon", 10000, Setting(0.004, 0.95, 0.004)),
    ("poisson", "kfac-jax", 1000, Setting()),
    ("poisson", "natural_gradient", 200, Setting()),
    ("logistic", "sgd", 10000, Setting(64.0)),
    ("logistic", "adam", 10000, Setting(32.0)),
    ("logistic", "muon", 10000, Setting(16.0, 0.95, 16.0)),
    ("logistic", "kfac-jax", 1000, Setting()),
    ("logistic", "natural_gradient", 50, Setting()),
]
