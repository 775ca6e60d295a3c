"""The groups of measurements, a file each, with `measure(run)`, `tables(run)`, `targets(run)`."""

import pkgutil
from importlib import import_module

SECTIONS = {
    name.replace("_", "-"): import_module(f"{__name__}.{name}")
    for _, name, _ in pkgutil.iter_modules(__path__)
}
