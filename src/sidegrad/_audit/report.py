"""What an audit finds."""

from dataclasses import dataclass, field
from math import nan
from os import PathLike
from typing import Any

from sidegrad._text import table


@dataclass(frozen=True)
class LossReport:
    """One loss and its gradient. A field is None where it does not apply."""

    loss: float | None  # unweighted
    parameters: tuple[str, ...]  # those that it reaches, as in `net.named_parameters()`
    norm: float  # of the weighted gradient, over the model's parameters
    head_norm: float  # the same, over all other parameters
    cosine: float | None = None  # with the task's gradient, over the parameters that it reaches
    spread: float | None = None  # of the samples' directions: 0 if all agree, about 1 if unrelated
    lonely_anchors: int | None = None  # contrastive anchors with no positive


@dataclass(frozen=True)
class RuleReport:
    """A feedback rule's angles to backprop, in degrees."""

    signal_angle: float | None  # of the gradient that it sends back
    weight_angle: float | None  # between B and W


@dataclass(frozen=True)
class Problem:
    kind: str
    layer: str | None  # None for the task
    message: str


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of `sidegrad.audit`. Its repr is a table."""

    task: LossReport | None
    objectives: dict[str, LossReport]
    feedback: dict[str, RuleReport]
    problems: list[Problem]
    # For each isolated block, the angle in degrees between its whole update and backprop's.
    blocks: dict[str, float | None] = field(default_factory=dict)
    unreached: tuple[str, ...] = ()  # the trainable parameters that no loss reaches

    def plot(self, path: str | PathLike[str] | None = None) -> Any:
        """Draw the norm and the cosine of each loss's gradient, by depth. This needs matplotlib.

        Returns the figure, and also saves it if there is a `path`.
        """
        from matplotlib.figure import Figure

        figure = Figure(figsize=(max(6, 0.25 * len(self.objectives)), 4), layout="constrained")
        norms, cosines = figure.subplots(2, sharex=True)
        names, reports = [name or "(model)" for name in self.objectives], self.objectives.values()
        norms.plot(names, [r.norm for r in reports], marker="o", label="local loss")
        if self.task is not None:
            norms.axhline(self.task.norm, color="grey", linestyle="--", label="task, whole model")
        norms.set(
            ylabel="gradient norm", yscale="log" if all(r.norm > 0 for r in reports) else "linear"
        )
        norms.legend()
        cosines.plot(names, [nan if r.cosine is None else r.cosine for r in reports], marker="o")
        cosines.axhline(0, color="grey", linewidth=0.5)
        cosines.set(ylabel="cosine with the task's", xlabel="layer", ylim=(-1.05, 1.05))
        cosines.tick_params("x", labelrotation=90 if len(names) > 6 else 0)
        if path is not None:
            figure.savefig(path, dpi=100)
        return figure

    def __repr__(self) -> str:
        losses = ({} if self.task is None else {"(task)": self.task}) | self.objectives
        rows = [("loss", "value", "norm", "head norm", "cosine", "spread", "reaches")]
        for name, r in losses.items():
            numbers = map(_shown, (r.loss, r.norm, r.head_norm, r.cosine, r.spread))
            rows.append((name or "(model)", *numbers, _owners(r.parameters)))  # type: ignore[arg-type]
        angles = [("feedback", "signal angle", "weight angle")]
        for name, rule in self.feedback.items():
            angles.append((name or "(model)", _shown(rule.signal_angle), _shown(rule.weight_angle)))
        blocks = [("block", "angle to backprop")]
        blocks += [(name or "(model)", _shown(angle)) for name, angle in self.blocks.items()]
        problems = [f"  {problem.kind}: {problem.message}" for problem in self.problems]
        parts = [table(part) for part in (rows, blocks, angles) if len(part) > 1]
        if self.unreached:
            parts.append(f"  No loss reaches: {_owners(self.unreached)}")
        return "\n\n".join([*parts, "\n".join(problems) or "  No problems found."])


def _shown(number: float | None) -> str:
    return "-" if number is None else f"{number:.3g}"


def _owners(parameters: tuple[str, ...]) -> str:
    """The modules that hold `parameters`, briefly."""
    names = [
        name.removeprefix("model.").rpartition(".")[0] or "(model)"
        if name.startswith("model.")
        else name.partition(".")[0].replace("objectives", "head")
        for name in parameters
    ]
    names = list(dict.fromkeys(names))
    if len(names) > 6:
        names = [*names[:2], f"... {len(names) - 4} more ...", *names[-2:]]
    return ", ".join(names) or "nothing"
