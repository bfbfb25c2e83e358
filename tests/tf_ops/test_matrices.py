import numpy as np
import pytest

from tests.tf_ops.table import Fed, check, each, fed, row

SQUARE, TALL, WIDE, RHS = fed(2, 4, 4), fed(2, 5, 3), fed(2, 3, 5), fed(2, 4, 3)
DEFINITE = Fed(SQUARE.array @ SQUARE.array.mT + np.triu(np.ones((4, 4), "float32")))

DIAGONALS = [
    row(each("Diag MatrixDiag"), fed(2, 3)),
    row("DiagPart", fed(2, 3, 2, 3)),
    row("MatrixDiagPart", fed(-2, -3, -5)),
    row("MatrixSetDiag", TALL, fed(2, 3)),
    row("MatrixDiagV3", fed(2, 3), 1, -1, -1, 0.0),
    row("MatrixDiagV2", fed(3), -1, -1, 5, Fed(9.0)),
    row("MatrixDiagPartV2", WIDE, -1, 0.0),
    *[
        case
        for align in ("RIGHT_LEFT", "LEFT_RIGHT")
        for case in (
            row("MatrixDiagV3", fed(2, 4, 3), [-1, 2], -1, -1, 9.0, align=align),
            row("MatrixDiagPartV3", WIDE, [-2, 3], 9.0, align=align),
            row("MatrixSetDiagV3", TALL, fed(2, 5, 3), [-3, 1], align=align),
        )
    ],
    row("MatrixBandPart", WIDE, 1, -1),
    row("MatrixBandPart", fed(-5, -4), Fed(-1, "int64"), Fed(1, "int64")),
]

SOLVERS = [
    row(each("MatrixDeterminant LogMatrixDeterminant Lu MatrixInverse"), SQUARE),
    row("MatrixDeterminant", Fed([[0.0, 0, 1], [0, 0, 2], [0, 3, 4]])),
    row("MatrixInverse", fed(-3, -3), adjoint=True),
    row("Cholesky", DEFINITE),
    row("MatrixSolve", SQUARE, RHS, adjoint=True),
    row("MatrixTriangularSolve", DEFINITE, RHS),
    row("MatrixTriangularSolve", DEFINITE, fed(3, 1, 4, 2), lower=False, adjoint=True),
    row("MatrixSolveLs", TALL, fed(2, 5, 2), np.float64(0.5)),
    row("MatrixSolveLs", WIDE, fed(2, 3, 2), np.float64(0.0)),
    row("MatrixSolveLs", TALL, fed(2, 5, 2), np.float64(0.0), fast=False),
    row("TridiagonalSolve", fed(2, 3, 4), RHS),
    row("TridiagonalMatMul", *(fed(2, 1, 4, seed=i) for i in range(3)), RHS),
    row("Qr", TALL),
    row("Qr", WIDE, full_matrices=True),
    row("Svd", SQUARE),
    row("Svd", TALL, full_matrices=True),
    row("Svd", WIDE),
    row(each("Svd Qr MatrixInverse"), fed(3, 4, 4, dtype="float64")),
    row("Svd", fed(17, 17), compute_uv=False, keep=[0]),
    row("SelfAdjointEigV2", SQUARE, compute_v=False, keep=[0]),
]


@pytest.mark.parametrize("case", DIAGONALS + SOLVERS)
def test_matches_tensorflow(case):
    check(case)
