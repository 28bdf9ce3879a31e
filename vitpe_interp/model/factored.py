"""Products of two thin matrices, such as a head's QK and OV circuits."""

from numbers import Integral
from typing import Any, final

import torch
from jaxtyping import Complex, Float
from torch import Tensor

from vitpe_interp.matmul import linear
from vitpe_interp.memory import require_memory
from vitpe_interp.precision import precise_device, widened

_VALUES_AT_ONCE = 2**23


@final
class FactoredMatrix:
    """The matrix `A @ B`, kept as its factors. Leading axes, such as layer and head, are a batch.

    `@` with a matrix or another `FactoredMatrix` gives a `FactoredMatrix`, and with a vector it
    gives a tensor. Indexing acts on the axes of the product. Decompositions are in fp32 or better.

    Args:
        A: Of shape (..., left, middle).
        B: Of shape (..., middle, right).

    Example:
        ```python
        circuits = model.folded().OV  # layer, head, d_model, d_model
        circuits[2, 1].S, circuits.eigenvalues, (circuits[0, 0] @ circuits[1]).norm()
        ```
    """

    def __init__(self, A: Tensor, B: Tensor) -> None:
        if min(A.ndim, B.ndim) < 2 or A.shape[-1] != B.shape[-2]:
            raise ValueError(
                "The factors need shapes (..., left, middle) and (..., middle, right), not "
                f"{tuple(A.shape)} and {tuple(B.shape)}."
            )
        leading = torch.broadcast_shapes(A.shape[:-2], B.shape[:-2])
        self.A, self.B = A.expand(*leading, -1, -1), B.expand(*leading, -1, -1)
        self.ldim, self.mdim, self.rdim = A.shape[-2], A.shape[-1], B.shape[-1]
        self.shape = torch.Size([*leading, self.ldim, self.rdim])
        self.ndim = len(self.shape)

    @property
    def AB(self) -> Float[Tensor, "*leading left right"]:
        """The product, written out."""
        n_bytes = self.shape.numel() * self.A.element_size()
        require_memory(n_bytes, self.A.device, f"Writing out {self!r}", "Index it first.")
        return self.A @ self.B

    @property
    def BA(self) -> Float[Tensor, "*leading middle middle"]:
        """The product the other way round, which has the same eigenvalues but for zeros."""
        if self.ldim != self.rdim:
            raise ValueError(f"{self!r} is not square, so it has no BA and no eigenvalues.")
        return self.B @ self.A

    @property
    def T(self) -> "FactoredMatrix":
        """Each matrix transposed."""
        return FactoredMatrix(self.B.mT, self.A.mT)

    @property
    def pair(self) -> tuple[Tensor, Tensor]:
        """`A` and `B`."""
        return self.A, self.B

    @property
    def eigenvalues(self) -> Complex[Tensor, "*leading middle"]:
        """Those that the thin factors leave free to differ from zero, in no order."""
        values: Tensor = torch.linalg.eigvals(
            _solvable(FactoredMatrix(*map(widened, self.pair)).BA)
        )
        return values.to(self.A.device)

    def svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """`U`, `S` and `V`, such that the product is `U @ S.diag_embed() @ V.mT`."""
        (left, upper), (right, lower) = (torch.linalg.qr(_solvable(x)) for x in (self.A, self.B.mT))
        U, S, Vh = torch.linalg.svd(upper @ lower.mT, full_matrices=False)
        device = self.A.device
        return (left @ U).to(device), S.to(device), (right @ Vh.mT).to(device)

    U = property(lambda self: self.svd()[0], doc="Left singular vectors: (..., left, middle).")
    S = property(lambda self: self.svd()[1], doc="Singular values, falling: (..., middle).")
    V = property(lambda self: self.svd()[2], doc="Right singular vectors: (..., right, middle).")

    def norm(self) -> Float[Tensor, "*leading"]:
        """The Frobenius norm of each matrix."""
        A, B = map(widened, self.pair)
        return ((A.mT @ A) * (B @ B.mT)).sum((-2, -1)).clamp(min=0).sqrt()

    def collapse_l(self) -> Tensor:
        """`S · Vᵀ`: the product without its left singular vectors, as (..., middle, right)."""
        _, S, V = self.svd()
        return (V * S[..., None, :]).mT

    def collapse_r(self) -> Tensor:
        """`U · S`: the product without its right singular vectors, as (..., left, middle)."""
        return self.T.collapse_l().mT

    def make_even(self) -> "FactoredMatrix":
        """The same product, from factors that have the same singular values."""
        U, S, V = self.svd()
        root = S.sqrt()[..., None, :]
        return FactoredMatrix(U * root, (V * root).mT)

    def get_corner(self, k: int = 3) -> Tensor:
        """The first `k` entries along every axis of the product."""
        return self[(slice(k),) * self.ndim].AB

    def unsqueeze(self, axis: int) -> "FactoredMatrix":
        """With one more leading axis, of size 1."""
        return FactoredMatrix(self.A.unsqueeze(axis), self.B.unsqueeze(axis))

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, FactoredMatrix):
            middle = self.B @ other.A
            if self.mdim <= other.mdim:
                return FactoredMatrix(self.A, middle @ other.B)
            return FactoredMatrix(self.A @ middle, other.B)
        if other.ndim == 1:
            return (self.A @ (self.B @ other[:, None]))[..., 0]
        return FactoredMatrix(self.A, self.B @ other)

    def __rmatmul__(self, other: Tensor) -> Any:
        if other.ndim == 1:
            return (other[None] @ self.A @ self.B)[..., 0, :]
        return FactoredMatrix(other @ self.A, self.B)

    def __mul__(self, scalar: Any) -> "FactoredMatrix":
        if torch.as_tensor(scalar).numel() != 1:
            raise ValueError("A FactoredMatrix is multiplied by one number. For more, take .AB.")
        return FactoredMatrix(self.A * scalar, self.B)

    __rmul__ = __mul__

    def __getitem__(self, index: Any) -> "FactoredMatrix":
        """A single row or column keeps its axis, so that the result is a matrix still."""
        parts = list(index) if isinstance(index, tuple) else [index]
        rest = [slice(None)] * (self.ndim - sum(p is not None and p is not ... for p in parts))
        at = next((place for place, part in enumerate(parts) if part is ...), len(parts))
        *leading, row, column = parts[:at] + rest + parts[at + 1 :]
        if row is None or column is None:
            raise IndexError("A new axis goes before the rows and columns of a FactoredMatrix.")
        row, column = (
            [int(part)] if isinstance(part, Integral) or getattr(part, "ndim", 1) == 0 else part
            for part in (row, column)
        )
        A, B = (factor[(*leading, slice(None), slice(None))] for factor in self.pair)
        return FactoredMatrix(A[..., row, :], B[..., column])

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"FactoredMatrix(shape={tuple(self.shape)}, middle={self.mdim})"


def _solvable(matrix: Tensor) -> Tensor:
    return widened(matrix.to(precise_device(matrix.device)))


def shortened(matrix: FactoredMatrix) -> Tensor:
    """Fewer rows, whose product with anything has the same norm as that of `matrix`."""
    upper: Tensor = torch.linalg.qr(_solvable(matrix.A), mode="r").R
    return upper.to(matrix.B.device) @ widened(matrix.B)


def composition_scores(
    left: FactoredMatrix, right: FactoredMatrix, broadcast_dims: bool = True
) -> Tensor:
    """‖left @ right‖ / (‖left‖ ‖right‖): how much `right` reads of what `left` writes.

    The norms are Frobenius's (Elhage et al., 2021). A matrix of zeros composes with nothing.

    Args:
        left: Such as the OV circuits of earlier heads.
        right: Such as the QK circuits of later ones.
        broadcast_dims: Score every pair, with the leading axes of `left` and then those of
            `right`. With False, the two are paired along their leading axes.
    """
    writes, reads = unit(shortened(left)), unit(shortened(right.T))
    if not broadcast_dims:
        scores: Tensor = torch.linalg.matrix_norm(writes @ reads.mT)
        return scores
    scores = product_norms(*(x.reshape(-1, *x.shape[-2:]) for x in (writes, reads)))
    return scores.view((*left.shape[:-2], *right.shape[:-2]))


def unit(matrices: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Each matrix divided by its norm, unless that is zero."""
    size: Tensor = torch.linalg.matrix_norm(matrices, keepdim=True)
    return matrices / size.where(size > 0, 1)


def product_norms(
    left: Float[Tensor, "left _ width"], right: Float[Tensor, "right _ width"]
) -> Float[Tensor, "left right"]:
    """The norm of `a @ b.T` for every pair, with all of `right` in one product."""
    stacked = right.reshape(-1, right.shape[-1])
    parts = left.split(max(1, _VALUES_AT_ONCE // (left.shape[1] * len(stacked))))
    products = (linear(part, stacked).unflatten(2, right.shape[:2]) for part in parts)
    return torch.cat([torch.linalg.vector_norm(each, dim=(1, 3)) for each in products])
