"""The tool of config/recipes/calculator.yaml."""

import operator
import re

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> str:
    """Works out a sum.

    Args:
        expression: Such as 12 * 34.
    """
    if not (found := re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)):
        raise ValueError("write two whole numbers with +, - or * between them")
    return str(OPERATORS[found[2]](int(found[1]), int(found[3])))
