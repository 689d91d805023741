"""The structures that a Fisher matrix is stored in. Nothing here knows about models."""

from natgrad.operators.base import Operator
from natgrad.operators.explicit import Dense, Diagonal
from natgrad.operators.iterative import Sum
from natgrad.operators.kronecker import EigenKronecker, Kronecker

__all__ = ["Dense", "Diagonal", "EigenKronecker", "Kronecker", "Operator", "Sum"]
