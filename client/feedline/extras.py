"""Tells the user how to install an optional part of Feedline."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    """Raise, with the command that installs `extra`, unless `modules` are installed. Imports none of them."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"This needs Feedline's {extra} extra, and {', '.join(missing)} cannot be imported. "
            f'In a clone of Feedline, run: pip install ".[{extra}]"',
            name=missing[0],
        )
