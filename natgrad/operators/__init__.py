"""The structures that a Fisher matrix is stored in. Nothing here knows about models."""

from natgrad.operators.base import Operator, Solver, Sum
from natgrad.operators.explicit import Dense, Diagonal
from natgrad.operators.kronecker import EigenKronecker, Kronecker

__all__ = ["Dense", "Diagonal", "EigenKronecker", "Kronecker", "Operator", "Solver", "Sum"]
