"""The molecular preset: bond-aware attention over atoms, and a regression for each molecule."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..arguments import check_choice
from ..dropout import SILVAVariationalDropout, reset_masks
from ..field import Map
from ..layers import GraphAttentionLocal
from ..point import Point, Wiring
from ..solvers import SolverConfig, SolverResult
from ..topology import Graphs
from .spectral import SpectralLinear
from .stack import (
    SolverOptions,
    Widths,
    adapter,
    build_head,
    network_output,
    point_configs,
    point_widths,
)


class SILVAMolecularLayer(Point):
    """f = dropout(norm(ReLU(W_stim(v) + local(z, bonds) + global_attr(the molecule's mean z)))).

    v and z are (atoms, hidden_dim), and `edge_attr` is (bonds, hidden_dim). In training, a solve
    holds one dropout mask and follows one power step of the spectral normalisation.
    """

    output_activation = staticmethod(torch.relu)

    def __init__(
        self,
        hidden_dim: int,
        *,
        num_heads: int = 4,
        dropout: float = 0.1,
        dropout_mode: str = "variational",
        spectral_norm: bool = True,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__()
        check_choice("dropout_mode", dropout_mode, ("variational", "disabled", "independent"))
        if dropout_mode == "independent":
            warnings.warn(
                "dropout_mode='independent' is run as 'variational': with a new mask at each step "
                "there is no fixed point",
                stacklevel=2,
            )
        self.local = GraphAttentionLocal(hidden_dim, num_heads, edge_dim=hidden_dim, concat=False)
        self.global_attr: nn.Module = nn.Linear(hidden_dim, hidden_dim)
        self.W_stim: nn.Module = nn.Linear(hidden_dim, hidden_dim)
        self.norm = nn.LayerNorm(hidden_dim)
        disabled = dropout_mode == "disabled"
        self.dropout: nn.Module = nn.Identity() if disabled else SILVAVariationalDropout(dropout)
        self.config = config or SolverConfig(alpha=0.5, max_iter=20)
        self.dropout_mode = "disabled" if disabled else "variational"
        self.hidden_dim, self.dropout_probability = hidden_dim, dropout
        self.spectral_norm = spectral_norm
        if spectral_norm:
            self._normalise()

    def _normalise(self) -> None:
        for name in ("global_attr", "W_stim"):
            setattr(self, name, SpectralLinear(getattr(self, name)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        # silva-networks 1.2.2 saved parts that change at every step of a training solve.
        if isinstance(self.W_stim, nn.Linear) and hasattr(self.W_stim, "weight_orig"):
            self._normalise()
        if self.dropout_mode == "independent" and isinstance(self.dropout, nn.Dropout):
            self.dropout = SILVAVariationalDropout(self.dropout.p).train(self.dropout.training)
            self.dropout_mode = "variational"

    def _wire(
        self, x_input: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor | None
    ) -> Wiring:
        stimulus = self.W_stim(x_input)
        wiring = Wiring(
            "W_stim", self.W_stim, stimulus, edge_index=edge_index, edge_attr=edge_attr, batch=batch
        )
        wiring.add("L", "local", self.local)
        molecules = Graphs(stimulus, batch)
        project: Map = self.global_attr
        if isinstance(project, SpectralLinear):
            project = partial(project, weight=project.weight)
        wiring.add_pooled(
            "global_attr",
            (molecules.mean, self.global_attr),
            lambda z: molecules.spread(project(molecules.mean(z))),
        )
        wiring.then("output_activation", self.output_activation)
        wiring.then("norm", self.norm)
        wiring.then("dropout", self.dropout)
        return wiring

    def f(
        self,
        z: Tensor,
        x_input: Tensor,
        edge_index: Tensor,
        edge_attr: Tensor,
        batch: Tensor | None,
    ) -> Tensor:
        """The undamped transition."""
        return self._wire(x_input, edge_index, edge_attr, batch).field(z)

    def forward(
        self,
        x_input: Tensor,
        edge_index: Tensor,
        edge_attr: Tensor,
        batch: Tensor | None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        """The fixed point, or its `SolverResult`."""
        reset_masks(self)
        for part in (self.global_attr, self.W_stim):
            if isinstance(part, SpectralLinear) and part.training:
                part.power_step()
        inputs = x_input, edge_index, edge_attr, batch
        return self._settle(self._wire(*inputs), z0, return_result, *inputs)


class SILVAMolecularRegressor(nn.Module):
    """Atoms and bonds -> a molecular point for each alpha -> mean over atoms -> regressor.

    Integer atoms and bonds are embedded, summing over their columns. Floating ones go through the
    projector that `atom_feature_dim` or `bond_feature_dim` makes, or else are used as they are.
    `alphas` defaults to (0.5, 0.2) and `max_iter` to 20.
    """

    def __init__(
        self,
        hidden_dim: Widths = 128,
        *,
        num_atom_types: int = 21,
        num_bond_types: int = 4,
        atom_feature_dim: int | None = None,
        bond_feature_dim: int | None = None,
        num_heads: int = 4,
        alphas: Sequence[float] | None = None,
        max_iter: int | None = None,
        dropout: float = 0.1,
        dropout_mode: str = "variational",
        spectral_norm: bool = True,
        out_dim: int = 1,
        **solver_options: Unpack[SolverOptions],
    ) -> None:
        super().__init__()
        configs = point_configs(alphas, max_iter, 20, solver_options)
        self.hidden_dims = widths = point_widths(hidden_dim, len(configs))
        self.atom_encoder = nn.Embedding(num_atom_types, widths[0])
        self.bond_encoder = nn.Embedding(num_bond_types, widths[0])
        self.atom_projector, self.bond_projector = (
            None if features is None else nn.Linear(features, widths[0])
            for features in (atom_feature_dim, bond_feature_dim)
        )
        self.layers = nn.ModuleList(
            SILVAMolecularLayer(
                dim,
                num_heads=num_heads,
                dropout=dropout,
                dropout_mode=dropout_mode,
                spectral_norm=spectral_norm,
                config=config,
            )
            for dim, config in zip(widths, configs, strict=True)
        )
        self.connectors = nn.ModuleList(_connector(*pair) for pair in pairwise(widths))
        self.edge_projectors = nn.ModuleList(adapter(widths[0], dim) for dim in widths)
        self.regressor = build_head((widths[-1], widths[-1]), out_dim)

    def forward(
        self,
        data: Any = None,
        *,
        x: Tensor | None = None,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        return_state: bool = False,
        return_results: bool = False,
    ) -> Any:
        """(molecules, out_dim), or (molecules,) if out_dim is 1; or a `SILVANetworkOutput`.

        `data` is any object with the attributes `x`, `edge_index`, `edge_attr` and `batch`.
        """
        if data is not None:
            x, edge_index, edge_attr, batch = (
                getattr(data, name, None) for name in ("x", "edge_index", "edge_attr", "batch")
            )
        if x is None or edge_index is None or edge_attr is None:
            raise ValueError(
                "give x, edge_index and edge_attr, by keyword or as attributes of data"
            )
        atoms = _encode("atom", x, self.atom_encoder, self.atom_projector)
        bonds = _encode("bond", edge_attr, self.bond_encoder, self.bond_projector)
        results: list[SolverResult] = []
        for index, layer in enumerate(self.layers):
            if index:
                atoms = self.connectors[index - 1](torch.tanh(results[-1].z))
            own_bonds = self.edge_projectors[index](bonds)
            results.append(layer(atoms, edge_index, own_bonds, batch, return_result=True))
        state = results[-1].z
        output = self.regressor(Graphs(state, batch).mean(state)).squeeze(-1)
        return network_output(output, results, return_state, return_results)


def _connector(in_dim: int, out_dim: int) -> nn.Linear:
    # At PyTorch's default scale the stimulus is weaker than the recurrent terms, and the point
    # that it feeds seldom settles.
    connector = nn.Linear(in_dim, out_dim)
    nn.init.normal_(connector.weight, std=3.5 / in_dim**0.5)
    return connector


def _encode(kind: str, values: Tensor, table: nn.Embedding, projector: nn.Linear | None) -> Tensor:
    """Ids or features, (n,) or (n, columns), as (n, width)."""
    columns = values[:, None] if values.ndim == 1 else values
    if not values.is_floating_point():
        if ((values < 0) | (values >= table.num_embeddings)).any():
            raise ValueError(
                f"{kind} ids run from {int(values.min())} to {int(values.max())}, but the model "
                f"has num_{kind}_types={table.num_embeddings}"
            )
        embedded: Tensor = table(columns.long()).sum(1)
        return embedded
    width = table.embedding_dim if projector is None else projector.in_features
    if columns.shape[1:] != (width,):
        raise ValueError(
            f"floating {kind} features must have {width} columns, not shape {tuple(values.shape)}; "
            f"pass integer ids, or build the model with a matching {kind}_feature_dim"
        )
    columns = columns.to(table.weight.dtype)
    encoded: Tensor = columns if projector is None else projector(columns)
    return encoded
