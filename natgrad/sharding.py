"""Placeholders."""


def automatic(f):
    return f


def placed_like(x, params):
    return x
