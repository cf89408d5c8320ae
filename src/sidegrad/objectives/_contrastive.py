"""Contrastive objectives."""

from typing import Any, Literal

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.contrast import MAX_ANCHORS, Contrast
from sidegrad._kernels.labels import IGNORED_LABEL, checked_labels, lonely_rows
from sidegrad._kernels.losses import check_embeddings, map_labels, map_rows
from sidegrad._layout import samples_of
from sidegrad._masks import any_valid, valid_in, zeroed
from sidegrad._protocol import Formula
from sidegrad._runs import of_run
from sidegrad._torch.modules import remember
from sidegrad._torch.randomness import StoredGenerator
from sidegrad.heads._calling import Head, PoolsFirst, check_head, size_head
from sidegrad.heads._defaults import PooledProjection
from sidegrad.objectives._classes import Labelled, LabelReader
from sidegrad.objectives._gathering import Gathering, in_group
from sidegrad.objectives._rounding import Shared, constant_if
from sidegrad.objectives._views import HasViews, runs_in, through_head_by_run


class Contrastive(Shared, Gathering, Labelled):
    """The options that the contrastive objectives share."""

    follows_autocast = True  # the kernels take half precision, and add up in float32
    scheduled = ("temperature",)

    def __init__(
        self,
        temperature: float,
        sampled_anchors: int | None,
        max_anchors: int,
        gather: bool | int,
        kernel: str | None,
        ignore_index: int,
    ) -> None:
        super().__init__(ignore_index)
        self.temperature = temperature
        self.sampled_anchors = sampled_anchors
        self.max_anchors = max_anchors
        self._set_gather(gather)
        self.kernel = kernel
        self.last_kernel: str | None = None
        self._contrast()
        self.draws = None if sampled_anchors is None else StoredGenerator()

    def _contrast(self, *form: Any) -> Contrast:
        shared = (self.temperature, self.sampled_anchors, self.max_anchors, self.kernel)
        return Contrast(*shared, *form)

    def _loss(self, contrast: Contrast, rows: Tensor, labels: Tensor) -> Tensor:
        generator = None if self.draws is None else self.draws.generator
        loss, kernel = contrast.loss(rows, labels, generator, bool(self.gather) and in_group())
        remember(self, "last_kernel", kernel)
        return constant_if(loss, _has_no_choice(contrast, labels)) if self.has_share else loss

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"


def _has_no_choice(contrast: Contrast, labels: Tensor) -> Tensor:
    """Whether each anchor's numerator is its denominator, so that the loss is constant."""
    kept = labels != IGNORED_LABEL
    is_pair = kept.sum() <= 2
    if not contrast.positives_inside_log or not len(labels):
        return is_pair
    largest = labels.where(kept, torch.iinfo(labels.dtype).min).max()
    return is_pair | ((labels == largest) | ~kept).all()


class SupCon(Contrastive, PoolsFirst):
    """Pull samples of one class together: `supcon_loss(head(output), target)`.

    The default head averages each position axis down to 3 cells and projects linearly to 128
    features. It sizes itself on the first forward. Any other `head` must return
    (samples, features); `nn.Flatten()` means no head.

    Under `Views` it is one loss over all views, with the labels repeated.
    `gather` compares with the samples of all ranks. Pass True, or the largest batch of any rank.

    >>> SupCon()(torch.ones(3, 8, 5, 5), torch.tensor([0, 0, 0])).detach()  # log 2
    tensor(0.6931)
    """

    _private_labels = False
    joins_views = True

    def __init__(
        self,
        temperature: float = 0.1,
        head: Head | None = None,
        *,
        channel_dim: int | None = None,
        sampled_anchors: int | None = None,
        max_anchors: int = MAX_ANCHORS,
        gather: bool | int = False,
        kernel: str | None = None,
        ignore_index: int = IGNORED_LABEL,
    ) -> None:
        super().__init__(temperature, sampled_anchors, max_anchors, gather, kernel, ignore_index)
        check_head(head, channel_dim)
        self.head = PooledProjection(channel_dim) if head is None else head

    def prepare_local(self, output: Any, target: Any) -> None:
        """Check the inputs and size the default head, at the cost of no arithmetic."""
        for run in (runs := runs_in(output)):
            self._settle(run)
        self._labels(runs, target)
        self._contrast().anchors(sum([len(run) for run in runs]))
        for run in runs:
            size_head(self.head, run)

    def forward(self, output: Any, target: Any = None, *, mask: Any = None) -> Tensor:
        runs, all_rows, all_labels = runs_in(output), [], []
        for run in runs:
            self._settle(run)
        given = self._labels(runs, target)
        found = through_head_by_run(self.head, runs, mask)
        for (rows, valid), labels in zip(found, given, strict=True):
            check_embeddings(rows)
            all_rows.append(rows)
            all_labels.append(self._kept(labels, rows, valid))
        rows, labels = (t[0] if len(runs) == 1 else torch.cat(t) for t in (all_rows, all_labels))
        if self.gather:
            rows, labels = self._gathered(rows, labels, self._private_labels, len(runs))
        return self._loss(self._contrast(), rows, labels)

    def _formula(self, output: Tensor, target: object) -> Formula | None:
        project, contrast = self._planned_head(output), self._contrast()
        if project is None or self.gather or self._private_labels:
            return None

        def loss(output: Tensor, labels: Tensor) -> Tensor:
            return self._loss(contrast, project(output), labels)

        return Formula(LabelReader(self.ignore_index, output.device), loss)

    def _labels(self, runs: list[Tensor], target: object) -> list[Tensor]:
        return [checked_labels(of_run(target, k), samples_of(run)) for k, run in enumerate(runs)]

    def lonely_anchors(self, output: Tensor, target: Any) -> int:
        return lonely_rows(self._kept(self._labels([output], target)[0], output))


class NTXent(HasViews, SupCon):
    """Pull the views of one sample together (Chen et al. 2020). It needs no target.

    The runs of the layer are the views, as in `net(Views(a, b))`, and the head takes each by
    itself. A single run holds two: `torch.cat([a, b])`. With `views=n`, each run holds n. This is
    `SupCon` with each sample's index as its label, and takes the same options.

    >>> NTXent()(torch.ones(4, 8)).detach()  # log 3
    tensor(1.0986)
    """

    _private_labels = True

    def __init__(
        self,
        temperature: float = 0.1,
        head: Head | None = None,
        *,
        views: int | None = None,
        channel_dim: int | None = None,
        sampled_anchors: int | None = None,
        max_anchors: int = MAX_ANCHORS,
        gather: bool | int = False,
        kernel: str | None = None,
    ) -> None:
        super().__init__(
            temperature,
            head,
            channel_dim=channel_dim,
            sampled_anchors=sampled_anchors,
            max_anchors=max_anchors,
            gather=gather,
            kernel=kernel,
        )
        self._set_views(views)

    def _labels(self, runs: list[Tensor], target: object) -> list[Tensor]:
        stacked = self._count_views(runs) // len(runs)
        samples = torch.arange(len(runs[0]) // stacked, device=runs[0].device)
        return [samples if stacked == 1 else samples.repeat(stacked)] * len(runs)


class FeatureMapContrast(Contrastive):
    """Contrast each channel's map with all other maps of the batch. It has no head.

    With `positives="sample"` a map's positives are the other maps of its sample, and the target is
    not used. This makes a sample's channels alike, which can lower accuracy. With
    `positives="class"` they are the same channel in the other samples of its class, and the target
    holds the labels. `gather` is as in `SupCon`.
    `sidegrad.functional.feature_map_contrast_loss` describes the other options.

    >>> FeatureMapContrast()(torch.ones(2, 2, 4, 4))  # log 3
    tensor(1.0986)
    """

    def __init__(
        self,
        temperature: float = 0.1,
        *,
        positives: Literal["sample", "class"] = "sample",
        reduction: Literal["mean", "sum"] = "mean",
        positives_inside_log: bool = False,
        positives_in_denominator: bool = True,
        channel_dim: int | None = None,
        sampled_anchors: int | None = None,
        max_anchors: int = MAX_ANCHORS,
        gather: bool | int = False,
        kernel: str | None = None,
        ignore_index: int = IGNORED_LABEL,
    ) -> None:
        super().__init__(temperature, sampled_anchors, max_anchors, gather, kernel, ignore_index)
        _checks.one_of(positives, ("sample", "class"), "positives")
        _checks.one_of(reduction, ("mean", "sum"), "reduction")
        self.positives = positives
        self.reduction = reduction
        self.positives_inside_log = positives_inside_log
        self.positives_in_denominator = positives_in_denominator
        self.channel_dim = channel_dim

    def prepare_local(self, output: Tensor, target: Any) -> None:
        """Check the inputs, at the cost of no arithmetic."""
        maps = self._maps(output)
        if self.positives == "class":
            checked_labels(target, len(maps))
        self._contrast().anchors(maps.shape[0] * maps.shape[1])
        if maps.shape[2:].numel() == 1:
            raise ValueError(
                "FeatureMapContrast has a zero gradient on an output of shape "
                f"{tuple(output.shape)}: normalising a feature map of one element leaves only its "
                "sign. Attach it to a layer with larger maps, or use SupCon."
            )

    def forward(self, output: Tensor, target: Any = None, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        maps = self._maps(output)
        valid, by_class = valid_in(maps, mask), self.positives == "class"
        labels = self._labels(maps, target, valid)
        maps = zeroed(maps, valid).unsqueeze(-1)  # a vector has one position
        if self.gather:
            maps, labels = self._gathered(maps, labels, not by_class)
        form = (self.reduction, self.positives_inside_log, self.positives_in_denominator)
        labels = map_labels(labels, maps.shape[1], by_class)
        return self._loss(self._contrast(*form), map_rows(maps), labels)

    def _labels(self, maps: Tensor, target: object, valid: Tensor | None = None) -> Tensor:
        if self.positives == "class":
            return self._kept(target, maps, valid)
        labels, present = torch.arange(len(maps), device=maps.device), any_valid(valid)
        return labels if present is None else labels.where(present, IGNORED_LABEL)

    def lonely_anchors(self, output: Tensor, target: Any) -> int:
        maps = self._maps(output)
        labels = self._labels(maps, target)
        return lonely_rows(map_labels(labels, maps.shape[1], self.positives == "class"))
