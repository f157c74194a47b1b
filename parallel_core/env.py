"""What the operator sets in the environment."""

import os


def positive_number(variable: str, default: float, example: str) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = 0
    if not value > 0:
        raise ValueError(f"{variable} is {text!r}. Use a number such as {example}, or unset it.")
    return value


def wants_eager() -> bool:
    return os.environ.get("DISTRI_EAGER") == "1"
